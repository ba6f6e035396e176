"""The statistics, time limits and searches that all experiments share. No pytest, and no prose."""
