"""How users' values become bytes and digests, and come back."""
