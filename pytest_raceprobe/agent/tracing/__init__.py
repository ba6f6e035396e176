"""Tells the scheduler where each thread is."""
