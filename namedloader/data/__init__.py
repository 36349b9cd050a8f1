"""Ordinary datasets, which know nothing of the loader."""
