"""Follows and holds the threads that native code starts.

A process can't stop its own threads, so all of this runs in the janitor. Each process asks to be
followed through `agent/pausing/native.py`. `tracer` seizes its threads, `moments` reads their
system calls, and `holder` applies the rules. A stand-in waits for each held thread, in the same
queue as Python's threads.
"""
