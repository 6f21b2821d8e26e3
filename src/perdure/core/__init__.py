"""Deterministic execution and replay. No I/O and no real clock."""
