"""Brings a process into a trial, and keeps its actors and its log."""
