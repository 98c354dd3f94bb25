"""The host's side of work that runs on a worker. `affidavit.remote` has the worker's."""
