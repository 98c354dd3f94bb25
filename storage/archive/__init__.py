"""Sealed runs as Parquet files, from any number of stores in one bucket."""
