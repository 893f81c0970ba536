"""`tune`: updates a model against a reward, and hands it back only if it is better."""
