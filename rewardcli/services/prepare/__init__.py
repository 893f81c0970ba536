"""`prepare`: from a corpus and a base model to a dataset. `run.prepare` is the way in."""
