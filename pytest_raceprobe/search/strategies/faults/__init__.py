"""Strategies that inject a fault. They run only when asked for."""
