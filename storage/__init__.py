"""Where runs are kept. Blocking code that holds no policy.

`protocols` says what a store must do, `local` is the store in a folder, and `archive` keeps sealed
runs as Parquet files. The other modules are parts that those share.
"""
