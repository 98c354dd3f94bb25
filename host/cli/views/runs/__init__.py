"""Runs, and what hangs on one: steps, requests, artifacts and judgments."""
