"""Workflows given as data: YAML pipelines and built graphs, run by one interpreter."""
