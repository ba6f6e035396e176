"""Fits in with other plugins and harnesses."""
