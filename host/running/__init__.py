"""The runtime that a host opens, and what it reads back."""
