"""Counts, statistics and verdicts, and the renderers that show them."""
