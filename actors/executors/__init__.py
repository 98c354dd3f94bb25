"""The executors: run steps and tools, and answer calls from the record."""
