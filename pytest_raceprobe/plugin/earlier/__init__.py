"""Finds the earlier tests that bring a failure on, and what they leave behind."""
