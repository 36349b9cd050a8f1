"""Samples to a batch: structure, names, padding, concatenation and checks."""
