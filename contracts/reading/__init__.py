"""From a record and its payloads to the objects that hosts read."""
