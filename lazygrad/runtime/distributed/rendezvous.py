"""Introduces processes to each other over TCP, and tells each when another is lost.

One process, the host, listens at the address that the program gave, until all others have come. Each of those sends a
line of JSON with a short note, and gets back everyone's notes. The connections then stay open and silent, so that the
end of one shows that a process has died. No tensor or pickle travels here.
"""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import socket
import time
import weakref
from typing import Any, NamedTuple

from lazygrad.runtime.distributed.errors import DistError

NOTE_BYTES = 1 << 14
RETRY_SECONDS = 0.05
GOODBYE = b"."
# A host that has gone without closing its connections is noticed after 20 s.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 5}
_open: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Hello(NamedTuple):
    """What a process says when it arrives."""

    job: str  # the host turns away a process of another job
    role: str  # "rank" or "node"
    size: int
    place: int | None  # None takes any that is free
    note: str


class Meeting:
    """The processes that have met. The host has place 0 and a connection to each other one."""

    def __init__(self, role: str, place: int, notes: list[str], connections: dict[int, socket.socket]) -> None:
        self.role, self.place, self.notes, self._connections = role, place, notes, connections
        self._selector = selectors.PollSelector()
        for other, connection in connections.items():
            self._selector.register(connection, selectors.EVENT_READ, other)

    def poll(self, timeout: float | None) -> bool:
        """Whether all connected processes have said goodbye. Raises DistError if one has gone without."""
        for key, _ in self._selector.select(timeout) if self._selector.get_map() else ():
            if _read(self._connections[key.data], 1) != GOODBYE:
                raise DistError(f"{self.role} {self.place} has lost {self.role} {key.data}")
            self._selector.unregister(key.fileobj)
        return not self._selector.get_map()

    def say_goodbye(self) -> None:
        for connection in self._connections.values():
            with contextlib.suppress(OSError):
                connection.sendall(GOODBYE)

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()


def listen(address: Address) -> socket.socket:
    """A socket that listens at that address alone."""
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        family, *_, place = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(place, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise DistError(f"cannot listen at {address} for the other processes of the job: {error}") from None


def free_port(host: str) -> int:
    with listen(Address(host, 0)) as listener:
        return listener.getsockname()[1]


def meet(address: Address, hello: Hello, timeout: float) -> Meeting:
    """Wait for all processes. The host is the one of place 0, or if places are free, the first that can listen."""
    if hello.place == 0:
        return _Reception(listen(address), hello).hold(timeout)
    problem, deadline = None, time.monotonic() + timeout
    while (left := deadline - time.monotonic()) > 0:  # the host may not have started yet
        if hello.place is None and (listener := _listener_if_first(address)) is not None:
            return _Reception(listener, hello).hold(timeout)
        try:
            connection = _connect(address, min(left, 10))
        except OSError as error:
            problem = error
            time.sleep(RETRY_SECONDS)
        else:
            return _visit(connection, address, hello, timeout)
    raise DistError(f"nothing has answered at {address} in {timeout:g} s: {problem}")


def _listener_if_first(address: Address) -> socket.socket | None:
    try:
        return listen(address)
    except DistError:
        return None


class _Reception:
    """The host's side of a meeting. It drops whatever does not greet it as a process of its job."""

    def __init__(self, listener: socket.socket, own: Hello) -> None:
        self.listener, self.own = listener, own
        self.selector = selectors.PollSelector()
        self.selector.register(listener, selectors.EVENT_READ)
        self.unread: dict[socket.socket, bytes] = {}
        self.guests: dict[socket.socket, Hello] = {}

    def hold(self, timeout: float) -> Meeting:
        try:
            with self.listener:  # closed before anyone is answered, so that the next meeting can have the address
                self._wait(timeout)
        except BaseException as error:
            for connection in self.guests:
                _answer(connection, {"error": str(error)})
                connection.close()
            raise
        finally:
            for connection in self.unread:
                connection.close()
        free = (n for n in range(1, self.own.size) if all(x.place != n for x in self.guests.values()))
        connections = {hello.place or next(free): connection for connection, hello in self.guests.items()}
        notes = [self.own.note, *(self.guests[connections[n]].note for n in range(1, self.own.size))]
        for place, connection in connections.items():
            _answer(connection, {"place": place, "notes": notes})
        return Meeting(self.own.role, 0, notes, connections)

    def _wait(self, timeout: float) -> None:
        own, deadline = self.own, time.monotonic() + timeout
        while len(self.guests) < own.size - 1:
            if (left := deadline - time.monotonic()) <= 0:
                raise DistError(f"only {len(self.guests) + 1} of {own.size} {own.role}s have come in {timeout:g} s")
            for key, _ in self.selector.select(min(left, 60)):
                if key.fileobj is self.listener:
                    connection = _prepared(self.listener.accept()[0])
                    self.unread[connection] = b""
                    self.selector.register(connection, selectors.EVENT_READ, connection)
                elif key.data in self.guests:
                    raise DistError(f"a {own.role} has ended before all had come")
                elif len(self.guests) < own.size - 1:
                    self._hear(key.data)

    def _hear(self, connection: socket.socket) -> None:
        arrived, own = _read(connection, NOTE_BYTES), self.own
        text = self.unread[connection] = self.unread[connection] + arrived
        if arrived and b"\n" not in arrived and len(text) < NOTE_BYTES:
            return
        del self.unread[connection]
        hello = _parse_hello(text)
        if hello is None or (hello.job, hello.role) != (own.job, own.role):
            _answer(connection, {"error": "another job is meeting at that address"})
            self.selector.unregister(connection)
            return connection.close()
        is_taken = hello.place is not None and any(x.place == hello.place for x in self.guests.values())
        self.guests[connection] = hello
        if hello.size != own.size:
            raise DistError(f"the {own.role}s disagree about their number: {own.size} or {hello.size}")
        if is_taken or hello.place not in (None, *range(1, own.size)):
            raise DistError(f"two processes say that they are {own.role} {hello.place}")


def _parse_hello(text: bytes) -> Hello | None:
    try:
        hello = Hello(**json.loads(text))
    except (ValueError, TypeError, RecursionError):
        return None
    return hello if isinstance(hello.note, str) and isinstance(hello.place, int | None) else None


def _visit(connection: socket.socket, address: Address, hello: Hello, timeout: float) -> Meeting:
    try:
        connection.settimeout(timeout)
        connection.sendall(json.dumps(hello._asdict()).encode() + b"\n")
        match json.loads(_read_line(connection, NOTE_BYTES * hello.size)):
            case {"place": int(place), "notes": list(notes)} if len(notes) == hello.size:
                connection.settimeout(None)
                return Meeting(hello.role, place, list(map(str, notes)), {0: connection})
            case {"error": str(problem)}:
                pass
            case _:
                raise ValueError
    except TimeoutError:
        problem = f"not all have come in {timeout:g} s"
    except (OSError, ValueError):
        problem = "the process there has ended, or is not lazygrad"
    connection.close()
    raise DistError(f"the {hello.role}s could not meet at {address}: {problem}")


def _connect(address: Address, timeout: float) -> socket.socket:
    connection = socket.create_connection(address, timeout)
    if connection.getsockname() == connection.getpeername():  # TCP can connect an unused local port to itself
        connection.close()
        raise ConnectionRefusedError("nothing listens there")
    return _prepared(connection)


def _prepared(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    _open.add(connection)
    return connection


def _read(connection: socket.socket, most: int) -> bytes:
    """What has arrived, or nothing if the connection has ended."""
    try:
        return connection.recv(most)
    except OSError:
        return b""


def _read_line(connection: socket.socket, most: int) -> bytes:
    """One line, and nothing of what follows it."""
    line = b""
    while not line.endswith(b"\n") and len(line) < most and (ahead := connection.recv(NOTE_BYTES, socket.MSG_PEEK)):
        line += connection.recv(ahead.find(b"\n") + 1 or len(ahead))
    return line


def _answer(connection: socket.socket, message: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):
        connection.sendall(json.dumps(message).encode() + b"\n")


def _close_in_child() -> None:
    """A forked child, such as a DataLoader's worker, would keep its parent's connections open past its death."""
    for connection in list(_open):
        connection.close()


os.register_at_fork(after_in_child=_close_in_child)
