"""The folder store: DuckDB, a journal and file locks, in one folder."""
