"""A run's events, their hash chain, and the state that they fold into."""
