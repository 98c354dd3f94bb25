"""A store in one schema of a PostgreSQL database, which many hosts write to at once."""
