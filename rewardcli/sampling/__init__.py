"""The crossover plan and the decoding loop."""
