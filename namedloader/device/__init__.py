"""Pinning, and copying batches to a device ahead of the loop."""
