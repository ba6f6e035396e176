"""Follows the test into its threads and pools, and knows how they wait for each other."""
