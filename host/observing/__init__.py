"""Work that ran elsewhere: how it is reported, read from files and turned into events."""
