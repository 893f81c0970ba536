"""Base models: reading them and running them one position at a time."""
