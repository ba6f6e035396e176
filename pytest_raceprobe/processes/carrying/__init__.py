"""State of a process, in a form that another process can take over."""
