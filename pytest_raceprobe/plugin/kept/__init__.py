"""Looks after the test's processes that outlive a trial."""
