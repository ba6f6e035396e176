"""Looks at this process and the system, with the standard library alone."""
