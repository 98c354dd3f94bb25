"""Flows and policies that are declared in TOML or JSON."""
