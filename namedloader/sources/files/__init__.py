"""Finds the files that a user names, local or remote, and reads their bytes."""
