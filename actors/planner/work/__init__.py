"""The steps, checks and child flows of a running flow."""
