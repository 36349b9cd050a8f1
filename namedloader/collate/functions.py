"""Pickles written by release 0.1.0 look for these names here."""

from .collator import NamedCollate, NamedConvert, named_collate

__all__ = ["NamedCollate", "NamedConvert", "named_collate"]
