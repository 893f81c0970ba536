"""The default recipe: it weighs each token, then infers where natural text ends."""
