"""`once_per`: one write of a tool for each key, whichever run asks."""
