"""The numbered SQL files that build the database, and what applies them."""
