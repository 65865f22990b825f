"""A move, from the structure that is piped to its result."""
