"""The viewer's pages. Each is a function from a `Visit` to its HTML."""
