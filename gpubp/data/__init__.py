"""Numeric data sets: row storage, weights and splits."""
