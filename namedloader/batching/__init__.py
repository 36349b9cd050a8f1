"""Cuts samples into batches: by the indices of a task, by count, by a budget or by packing."""
