"""The rules of an experiment: answers from a record, what changed, and the report."""
