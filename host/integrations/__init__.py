"""Adapters for agent libraries. Each needs its own extra, and none is imported until it is used."""
