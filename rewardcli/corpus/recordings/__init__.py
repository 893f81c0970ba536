"""Reads sensor recordings: tables (CSV, TSV) and NumPy files."""
