"""DuckDB, the journal and payload custody. Blocking code that holds no policy."""
