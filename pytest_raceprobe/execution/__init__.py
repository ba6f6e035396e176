"""Runs one trial: its processes, its watchdog and its clean-up."""
