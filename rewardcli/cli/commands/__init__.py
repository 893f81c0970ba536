"""A file for each command: it turns flags into values, calls one service and renders the result."""
