"""Erasure, backup, archiving and users' SQL on a folder store."""
