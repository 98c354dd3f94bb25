"""The worker's side of remote steps and tools, and the way to it over Ray."""
