"""Implementations that are faster than the default ones of XLA's CPU compiler."""
