"""Says which task is next, and which tasks are this rank's."""
