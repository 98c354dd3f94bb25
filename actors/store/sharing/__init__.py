"""Several processes on one folder: one holds the store, and serves the others over a socket."""
