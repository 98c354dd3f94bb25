"""Shared by the pydantic-ai and LangGraph integrations: framework code run as recorded calls."""
