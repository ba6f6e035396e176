"""What --race-changed needs: git's changes, the names in a file, and the graph of imports."""
