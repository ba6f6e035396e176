"""Chooses plans and explains findings. Pure logic: it runs nothing itself."""
