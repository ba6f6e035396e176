"""The trial clock, and the timers of the test that run on it."""
