"""Strategies that aim at what a trace has shown."""
