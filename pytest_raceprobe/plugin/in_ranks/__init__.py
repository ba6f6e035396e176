"""Makes a rank feel like pytest: its fixtures, its seeds, and a word on what it lacks."""
