"""Adapters for agent libraries. Each needs its own extra, and none is imported until it is used.

A module here is public if it has an `__all__`, and then only those names are.
"""
