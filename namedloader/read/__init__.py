"""Task to samples to batch."""
