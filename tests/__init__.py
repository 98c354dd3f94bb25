"""A package, so that no installed package of this name can hide the folders under it."""
