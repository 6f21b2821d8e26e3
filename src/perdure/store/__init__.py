"""Where runs are kept, and the one writer that a process shares."""
