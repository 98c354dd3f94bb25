"""A package, because tests/host/workers must be one all the way up."""
