"""Training: `train` builds a dataset, a config and callbacks, and passes them to `fit_model`."""
