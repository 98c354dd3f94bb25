"""The store actor, and the ways in which other processes reach it."""
