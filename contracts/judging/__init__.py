"""Rules that judge a record: built-in checks, arbitration and replay comparison."""
