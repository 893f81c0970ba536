"""Continuing prompts with a model, and the plan of which prompts `prepare` continues."""
