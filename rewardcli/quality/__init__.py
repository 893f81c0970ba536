"""Measures of text: the checks of a dataset for `inspect`, and of generators for `compare`."""
