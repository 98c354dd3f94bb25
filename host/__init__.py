"""A runtime for agent flows."""
