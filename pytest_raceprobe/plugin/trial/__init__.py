"""Runs one item's trials."""
