"""Shared by the agent frameworks' integrations: their code, run as recorded calls."""
