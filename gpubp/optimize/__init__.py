"""Optimizers for a function of a flat vector, in that vector's array library and device."""
