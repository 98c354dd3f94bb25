"""Steps and tools on other machines: the host's side, the worker's side, and Ray between them."""
