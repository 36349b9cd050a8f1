"""All code that looks into a user's objects."""
