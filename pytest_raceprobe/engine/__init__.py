"""Runs one test: the loop over its trials, their tally, and the runs that explain them."""
