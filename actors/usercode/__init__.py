"""Running users' code, and reading what it returned or raised."""
