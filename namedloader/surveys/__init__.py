"""`survey`: reads a dataset once, and says what it holds and which samples are wrong."""
