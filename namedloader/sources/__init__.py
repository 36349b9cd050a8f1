"""Where samples come from: map-style datasets, streams, files and mixtures of those."""
