"""Puts a report into words."""
