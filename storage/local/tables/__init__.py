"""Rows into DuckDB and out of it."""
