"""What the `Lab` does around each run of a test."""
