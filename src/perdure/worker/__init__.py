"""Claims runs, executes them and commits what happened."""
