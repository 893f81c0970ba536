"""Readers for text and token files."""
