"""The services behind the commands that join corpus, model and dataset."""
