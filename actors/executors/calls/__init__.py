"""One call, from the line of code that makes it to its recorded outcome."""
