"""skyrl-agent as a library. Its public names are those of the top-level package."""
