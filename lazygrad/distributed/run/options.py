"""The options of `torchrun`, and the job that they describe."""

from __future__ import annotations

import argparse
import os
import sys
import urllib.parse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lazygrad.runtime.backends import device_count
from lazygrad.runtime.distributed.rendezvous import Address, free_port
from lazygrad.runtime.process import usable_cores

LOOPBACK = "127.0.0.1"
STATIC_PORT, C10D_PORT = 29500, 29400
JOIN_SECONDS = 600.0


def process_count(text: str) -> int:
    if text in ("gpu", "auto") and (count := device_count("cuda")):
        return count
    if text == "gpu":
        raise argparse.ArgumentTypeError("there is no CUDA device")
    if text in ("cpu", "auto"):
        return usable_cores()
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f'it must be "gpu", "cpu", "auto" or a whole number, 1 or more, not {text!r}')
    return int(text)


# Each has a second spelling with underscores, and takes its default from a variable such as PET_NNODES.
_VALUES: dict[str, tuple[Any, Any, str]] = {
    "--nproc-per-node": (process_count, 1, 'ranks on this host: a number, "gpu", "cpu" or "auto"'),
    "--nnodes": (str, "1", "how many hosts take part"),
    "--node-rank": (int, 0, "which of them this is, with the static rendezvous"),
    "--master-addr": (str, LOOPBACK, "the address at which host 0 listens for the others"),
    "--master-port": (int, None, f"its port (default: {STATIC_PORT}, or a free one if there is one host)"),
    "--rdzv-backend": (str, "static", '"static", or "c10d" to number the hosts as they come'),
    "--rdzv-endpoint": (str, "", "HOST:PORT, in place of the master's address and port"),
    "--rdzv-id": (str, "none", "a name that all hosts of the job share"),
    "--rdzv-conf": (str, "", "KEY=VALUE,...: timeout or join_timeout gives the seconds to wait for the hosts"),
    "--local-addr": (str, None, "a hint: MPI chooses its own addresses"),
    "--max-restarts": (int, 0, "how often all ranks start again after a failure"),
    "--monitor-interval": (float, 0.1, "the seconds between looks at the ranks"),
    "--start-method": (str, "spawn", "a hint: each rank is a new program"),
    "--role": (str, "default", "the name before a rank's number in the lines of --tee"),
    "--log-dir": (str, None, "the folder for --redirects and --tee (default: a temporary one)"),
    "--redirects": (str, "0", 'streams that go to files: 1 is stdout, 2 stderr, 3 both, and "0:1,1:3" goes by rank'),
    "--tee": (str, "0", "as --redirects, and to the console too"),
    "--local-ranks-filter": (str, "", 'the ranks whose output the console shows, such as "0,1"'),
}
_SWITCHES = {
    "--standalone": "use this host alone, and a free port",
    "--module": "run a module, as python -m does",
    "--no-python": "run an executable",
    "--run-path": "run a Python file, whatever --module and --no-python say",
}
_LETTERS = {"--module": "-m", "--redirects": "-r", "--tee": "-t"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def spellings(flag: str) -> list[str]:
        return list(filter(None, dict.fromkeys([_LETTERS.get(flag, ""), flag, "--" + flag[2:].replace("-", "_")])))

    def default(flag: str, otherwise: Any) -> Any:
        return os.environ.get("PET_" + flag[2:].replace("-", "_").upper(), otherwise)

    for flag, (kind, otherwise, text) in _VALUES.items():
        parser.add_argument(*spellings(flag), type=kind, default=default(flag, otherwise), metavar="X", help=text)
    for flag, text in _SWITCHES.items():
        parser.add_argument(*spellings(flag), action="store_true", default=default(flag, "0") != "0", help=text)
    parser.add_argument("training_script", metavar="script", help="the Python file to run")
    parser.add_argument("training_script_args", metavar="arguments", nargs=argparse.REMAINDER, help="what it is given")


def get_args_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torchrun", description="Run a script as this host's ranks of a job.")
    add_arguments(parser)
    return parser


def parse_args(args: Sequence[str] | None) -> argparse.Namespace:
    return get_args_parser().parse_args(args)


@dataclass(frozen=True)
class Streams:
    """Where the ranks' output goes. The dicts give by local rank a mask, with 1 for stdout and 2 for stderr."""

    folder: str | None
    redirected: dict[int, int]
    teed: dict[int, int]
    shown: frozenset[int]

    @property
    def are_plain(self) -> bool:
        return not any([*self.redirected.values(), *self.teed.values()]) and self.shown >= self.teed.keys()


@dataclass(frozen=True)
class JobSpec:
    command: list[str]
    ranks: int  # on this node
    nodes: int
    node: int | None  # None if the rendezvous chooses
    address: Address
    name: str
    role: str
    join_seconds: float
    restarts: int
    interval: float
    streams: Streams


def job_spec(options: Any) -> JobSpec:
    """Check the options. Launchers such as accelerate's set them without the parser, as text or as numbers."""
    try:
        ranks = process_count(str(options.nproc_per_node))
    except argparse.ArgumentTypeError as error:
        raise ValueError(f"--nproc-per-node: {error}") from None
    if options.rdzv_backend not in ("static", "c10d"):
        raise NotImplementedError(f'--rdzv-backend must be "static" or "c10d", not {options.rdzv_backend!r}')
    nodes = _node_count(str(options.nnodes))
    if options.standalone and nodes > 1:
        raise ValueError("--standalone is for one host, so --nnodes must be 1")
    node = 0 if options.standalone else int(options.node_rank) if options.rdzv_backend == "static" else None
    if node not in (None, *range(nodes)):
        raise ValueError(f"--node-rank must be from 0 to {nodes - 1}, not {node}")
    if int(options.max_restarts) < 0 or float(options.monitor_interval) <= 0:
        raise ValueError("--max-restarts cannot be negative, and --monitor-interval must be positive")
    conf = {key.strip(): x for key, _, x in (pair.partition("=") for pair in (options.rdzv_conf or "").split(","))}
    return JobSpec(
        command=_command(options),
        ranks=ranks,
        nodes=nodes,
        node=node,
        address=_address(options, nodes),
        name=str(options.rdzv_id),
        role=options.role,
        join_seconds=float(conf.get("join_timeout", conf.get("timeout", JOIN_SECONDS))),
        restarts=int(options.max_restarts),
        interval=min(float(options.monitor_interval), 5),
        streams=_streams(options, ranks),
    )


def _node_count(text: str) -> int:
    bounds = text.split(":")
    if len(bounds) > 2 or not all(x.isdecimal() and int(x) for x in bounds):
        raise ValueError(f"--nnodes must be a whole number, 1 or more, not {text!r}")
    if int(bounds[0]) != int(bounds[-1]):
        raise NotImplementedError(f"--nnodes={text}: a number of hosts that changes is not supported")
    return int(bounds[0])


def _command(options: Any) -> list[str]:
    script = [options.training_script, *options.training_script_args]
    is_module, is_executable = (bool(x) and not options.run_path for x in (options.module, options.no_python))
    if is_module and is_executable:
        raise ValueError("--module and --no-python exclude each other")
    if is_executable:
        return script
    if not is_module and not os.path.exists(script[0]):
        raise ValueError(f"there is no file {script[0]}")
    # Unbuffered, since a rank that is killed for another's error would lose what it had printed.
    return [os.environ.get("PYTHON_EXEC", sys.executable), "-u", *["-m"] * is_module, *script]


def _address(options: Any, nodes: int) -> Address:
    if options.standalone:
        host, port = LOOPBACK, 0
    elif options.rdzv_endpoint:
        parts = urllib.parse.urlsplit(f"//{options.rdzv_endpoint}")
        usual = STATIC_PORT if options.rdzv_backend == "static" else C10D_PORT
        host, port = parts.hostname or "", usual if parts.port is None else parts.port
    else:
        usual = STATIC_PORT if nodes > 1 else 0
        host, port = options.master_addr, usual if options.master_port is None else int(options.master_port)
    if not host or port not in range(nodes > 1, 1 << 16):
        raise ValueError(f"the hosts cannot meet at {Address(host, port)}: give an address and a port")
    return Address(host, port or free_port(host))


def _streams(options: Any, ranks: int) -> Streams:
    shown = [x.strip() for x in (options.local_ranks_filter or "").split(",") if x]
    if not all(map(str.isdecimal, shown)):
        raise ValueError(f"--local-ranks-filter must list numbers, not {options.local_ranks_filter!r}")
    masks = _masks("--redirects", str(options.redirects), ranks), _masks("--tee", str(options.tee), ranks)
    return Streams(options.log_dir, *masks, frozenset(map(int, shown) if shown else range(ranks)))


def _masks(flag: str, text: str, ranks: int) -> dict[int, int]:
    pairs = [x.partition(":")[::2] for x in text.split(",")] if ":" in text else [(str(n), text) for n in range(ranks)]
    if not all(rank.isdecimal() and mask in ("0", "1", "2", "3") for rank, mask in pairs):
        raise ValueError(f'{flag} must be 0, 1, 2 or 3, or pairs such as "0:1,1:3", not {text!r}')
    return dict.fromkeys(range(ranks), 0) | {int(rank): int(mask) for rank, mask in pairs}
