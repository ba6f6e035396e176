"""Starts, keeps, finds and ends the processes of a run."""
