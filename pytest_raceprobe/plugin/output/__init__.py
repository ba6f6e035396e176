"""Takes a result to pytest's reporters and to the report file."""
