"""Reward models: training them, storing them, and scoring with them."""
