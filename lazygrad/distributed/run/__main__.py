"""`python -m lazygrad.distributed.run`, and `lazygrad run -m torch.distributed.run`."""

from lazygrad.distributed.run import main

main()
