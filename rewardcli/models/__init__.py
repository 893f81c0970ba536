"""Language models: reading, running and writing them."""
