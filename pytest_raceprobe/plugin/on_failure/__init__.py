"""--race-on-failure: runs the suite as usual, and then probes the tests that failed."""
