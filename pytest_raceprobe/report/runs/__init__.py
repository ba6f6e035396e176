"""Relates a run to others: shards, a baseline and earlier nights."""
