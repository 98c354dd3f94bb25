"""Declaring flows and tools, in Python or in a manifest."""
