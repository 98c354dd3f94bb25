"""From findings to a run's status, and from two records to their differences."""
