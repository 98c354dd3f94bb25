"""A package, so that the runtime loads flows.py from its path as the module that tests import."""
