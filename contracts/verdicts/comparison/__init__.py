"""Comparing two records: a replay with its source, or one run with another."""
