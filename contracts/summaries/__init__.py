"""A run's record as hosts read it: a `Run`, a `Trace` or a row of a listing."""
