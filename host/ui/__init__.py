"""Runs as web pages. All that is shown or answered here goes through `af.Runtime`."""
