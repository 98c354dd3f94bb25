"""One tool call, from the step's own line of code to its recorded outcome."""
