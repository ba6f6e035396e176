"""Runs an item in another process.

`origin` is a copy of the session from before its first test, which forks for each assignment.
There `side_session` runs the tests and reports to no plugin, `file_guard` keeps the start-up from
changing any file, `file_journal` undoes what the tests do to the project's, and `supervising`
stops it between tests.
"""
