"""The tables and functions of a store, as one SQL file for each version."""
