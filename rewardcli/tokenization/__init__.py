"""Tokenizers, and the weighing of evidence about which one made some data."""
