"""The classic recipe: a small head on the last position of a frozen language model."""
