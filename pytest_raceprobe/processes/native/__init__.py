"""Follows and holds the threads that native code starts. All of it runs in the janitor."""
