"""Starts, watches and controls runs."""
