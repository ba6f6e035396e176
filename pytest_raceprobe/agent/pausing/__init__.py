"""Holds actors where the schedule says so."""
