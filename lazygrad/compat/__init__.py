"""Answers to the name `torch`, for programs that `lazygrad run` starts.

`finder` makes the modules, from the sources that `table` lists. For the rest of PyTorch, which `catalog` lists,
`lacking` has stand-ins, and `probes` tells when to give one. The other files hold names that only such programs need.
No other part of lazygrad imports them.
"""
