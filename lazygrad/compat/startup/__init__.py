"""The folder that `lazygrad run` puts on PYTHONPATH."""
