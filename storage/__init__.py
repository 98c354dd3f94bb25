"""DuckDB, the journal and payload blob_store. Blocking code that holds no policy."""
