"""`python -m lazygrad` is the `lazygrad` command."""

from lazygrad.tools.command import main

main()
