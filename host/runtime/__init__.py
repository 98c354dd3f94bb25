"""Opening a runtime, and all that a host does with it."""
