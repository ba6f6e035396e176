"""Find, measure and replay races in concurrent tests."""
