"""A module for each command. Services take plain values, and never print."""
