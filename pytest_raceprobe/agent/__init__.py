"""Runs inside each process under test, so it uses the standard library alone."""
