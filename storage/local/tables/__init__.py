"""The SQL that reads and fills the database, by table."""
