"""Probes a test under `torchrun -m pytest`, where each pytest is a rank.

Rank 0's pytest leads: it runs the search, prints and writes the report. The others follow.
None runs the test itself, since torchrun ends them all when one dies, and a rank that waits in a
collective can't be interrupted. Each starts a stand-in, which is killed and replaced when need be.
A method of `Trial` that the plugin uses needs a line in `stand_in` too.
"""
