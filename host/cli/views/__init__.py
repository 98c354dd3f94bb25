"""How results look to a person. A view takes result objects and does no I/O on the store."""
