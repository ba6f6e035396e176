"""What waits for the end of the session, since it needs processes with fixtures of their own."""
