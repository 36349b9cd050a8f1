"""The index and the unpacked records of each file, as kept in the cache folder."""
