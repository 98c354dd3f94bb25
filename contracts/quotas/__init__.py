"""Limits across runs: how one is declared, what counts in it, and which calls it stops."""
