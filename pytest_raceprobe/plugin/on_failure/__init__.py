"""--race-on-failure: runs the suite as usual, and then probes the tests that failed.

A green run loads only `recording`. Once pytest has ended its session, `afterwards` starts a second
pytest, in which `prober` shares the time among the failures, and publishes its answers.
"""
