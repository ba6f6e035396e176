"""Strategies that need no conflict, and so find races over what a trace can't see."""
