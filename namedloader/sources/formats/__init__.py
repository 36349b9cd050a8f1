"""Cuts a stream of bytes into records. No format knows of the index or of the cache."""
