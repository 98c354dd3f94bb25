"""Running users' code, on the host or on a worker, and reading what it returned or raised."""
