"""Trying past runs again under a new prompt, model or tool."""
