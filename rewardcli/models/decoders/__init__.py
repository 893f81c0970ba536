"""Ways to run a model one position at a time, with a KV cache."""
