"""Sampler to user, one way: schedule, fetch, workers, deliver."""
