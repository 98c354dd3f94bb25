"""What an operator does to a store: erasure, backup and SQL."""
