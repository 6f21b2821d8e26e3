"""Runs workflows on a fleet while its workers are killed or frozen and its database restarts."""
