"""Reads from `init_process_group`'s arguments and the environment which rank this is, and where the ranks meet."""

from __future__ import annotations

import os
from urllib.parse import parse_qsl, urlsplit

from lazygrad.runtime.distributed.joining import Invitation
from lazygrad.runtime.distributed.rendezvous import Address
from lazygrad.runtime.distributed.world import launch_command


def check_method(init_method: str | None) -> None:
    if init_method is not None and urlsplit(init_method).scheme not in ("env", "tcp"):
        raise NotImplementedError(f'init_process_group: init_method must be "env://" or "tcp://", not {init_method!r}')


def invitation(init_method: str | None, rank: int, size: int, timeout: float) -> Invitation | None:
    """How a process that mpiexec did not start finds the others, or None if it is alone."""
    url = urlsplit(init_method or "env://")
    query = dict(parse_qsl(url.query))
    if size == -1:
        size = int(query.get("world_size") or os.environ.get("WORLD_SIZE") or 1)
    if size == 1:
        return None
    if url.scheme == "env" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        raise RuntimeError(f"PyTorch's own torchrun holds the port where ranks would meet. Use: {launch_command(size)}")
    if rank == -1:
        rank = int(query.get("rank") or _variable("RANK"))
    if rank not in range(size):
        raise ValueError(f"init_process_group: rank {rank} is not one of {size}")
    host, port = (url.hostname, url.port) if url.scheme == "tcp" else map(_variable, ("MASTER_ADDR", "MASTER_PORT"))
    if not host or not str(port).isdecimal() or int(str(port)) not in range(1, 1 << 16):
        raise ValueError(f"init_process_group: the ranks need a host and a port to meet at, not {host}:{port}")
    return Invitation(Address(str(host), int(str(port))), rank, size, timeout)


def _variable(name: str) -> str:
    if not (value := os.environ.get(name)):
        raise ValueError(f"init_process_group: there are several ranks, so the variable {name} must be set")
    return value
