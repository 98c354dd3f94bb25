"""Runs that came in a packet or an archive, opened to be read and replayed."""
