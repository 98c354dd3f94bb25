"""The audit packet: one file from which a run can be checked without its store."""
