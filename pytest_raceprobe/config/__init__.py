"""Reads what the user asked for: options, markers and the ini file."""
