"""The store actor: it commits in groups, answers queries, and owns this runtime's runs."""
