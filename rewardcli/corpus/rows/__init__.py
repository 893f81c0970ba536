"""Rows that follow a corpus's own edges: one document each, or a prompt and one answer."""
