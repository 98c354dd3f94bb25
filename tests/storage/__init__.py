"""A package, so that `storage.records` is not looked for in the source folder of that name."""
