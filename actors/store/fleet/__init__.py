"""A store that the store actors of many hosts write to at once."""
