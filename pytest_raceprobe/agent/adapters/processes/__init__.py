"""Follows the test into `multiprocessing`, `subprocess` and the other ways to start a process."""
