"""Records what each statement touches."""
