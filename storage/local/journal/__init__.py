"""The file that makes a commit durable before DuckDB has it."""
