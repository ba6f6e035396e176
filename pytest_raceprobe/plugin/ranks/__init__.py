"""Gives a test its ranks."""
