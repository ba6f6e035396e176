"""Runs trials in copies of pytest's process, so that nothing they do stays in it."""
