"""Updates a generator against a reward, round by round."""
