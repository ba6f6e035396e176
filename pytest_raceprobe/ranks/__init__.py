"""Starts, supervises and ends ranks; process groups; GPU leases."""
