"""Reads files of records: JSONL, JSON arrays, CSV, TSV, Parquet and Arrow. See `reader`."""
