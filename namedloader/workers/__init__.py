"""Where tasks run: inline, in threads or in processes."""
