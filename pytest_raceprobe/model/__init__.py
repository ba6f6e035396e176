"""The plain data that every other layer speaks: sites, pauses, schedules and traces."""
