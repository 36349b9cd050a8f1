"""Batch to other process: the pickler, the shared-memory pool and the sockets between them."""
