"""Runs trials: their clock, their processes, and the loop over them."""
