"""Turns a failing schedule into a short, reliable one, and says what it shows. Pure logic."""
