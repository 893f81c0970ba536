"""Tokenizers for sensor streams: patch -> features -> vector -> id."""
