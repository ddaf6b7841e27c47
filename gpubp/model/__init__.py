"""A trained model: its ensemble, scalers, targets, predictions, metrics and file format."""
