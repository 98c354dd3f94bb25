"""The folder store. `store` is its entry, and `committer` takes a write to the disk."""
