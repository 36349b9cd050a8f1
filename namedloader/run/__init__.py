"""One epoch as the loop sees it."""
