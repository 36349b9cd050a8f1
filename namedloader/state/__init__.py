"""The position of a loader, its stored format, and returning to a position."""
