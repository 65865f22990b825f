"""Settings from the environment and the config files."""
