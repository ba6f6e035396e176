"""Turns what a trial left behind into a failure with one cause."""
