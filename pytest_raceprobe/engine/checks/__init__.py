"""The experiments that tell whether a failure is the test's own, and of what kind."""
