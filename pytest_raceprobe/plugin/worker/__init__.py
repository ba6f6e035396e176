"""Runs an item in another process."""
