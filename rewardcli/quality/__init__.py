"""Checks that say whether a dataset is fit to train on."""
