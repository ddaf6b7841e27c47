"""Utilities that are independent of neural networks."""
