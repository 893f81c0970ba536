"""`score`: what a reward model makes of texts, or of a dataset."""
