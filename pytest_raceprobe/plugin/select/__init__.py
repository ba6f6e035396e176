"""Chooses the tests to probe, and shares the time among them."""
