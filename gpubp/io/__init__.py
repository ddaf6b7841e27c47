"""Readers of data files: each returns an array or a `Table`."""
