"""All that the agent knows of torch. It uses torch only where the test has imported it."""
