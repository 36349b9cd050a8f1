"""Seeds, random generators, and the keyed permutation."""
