"""The stored forms of values: how each is written, and how it is rebuilt."""
