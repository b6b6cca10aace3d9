"""Datasets and loaders, and small things that the training library shares."""
