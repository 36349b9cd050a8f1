"""The import paths that release 0.2.0 documented or pickled."""
