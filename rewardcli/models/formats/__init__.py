"""A module for each way of storing a model, with its reader and its writer."""
