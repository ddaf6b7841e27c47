"""Preprocessing: schema inference, imputation and encoding of a `Table` as a numeric matrix."""
