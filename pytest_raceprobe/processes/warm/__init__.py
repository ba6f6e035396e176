"""Interpreters that import once what every child would, and are forked for each."""
