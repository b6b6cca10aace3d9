"""The `lazygrad` command."""
