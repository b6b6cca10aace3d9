"""The meeting of processes, here played by threads."""

import pickle
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from lazygrad.distributed import DistError, addresses
from lazygrad.runtime.distributed import rendezvous
from lazygrad.runtime.distributed.rendezvous import Address, Hello, meet

SECONDS = 60


@pytest.fixture
def address():
    return Address("127.0.0.1", rendezvous.free_port("127.0.0.1"))


@pytest.fixture
def arrive(address):
    with ThreadPoolExecutor(4) as threads:
        yield lambda place, size, job="": threads.submit(
            meet, address, Hello(job, "rank", size, place, f"{place}"), SECONDS
        )


def test_all_get_the_notes_and_learn_who_is_lost(arrive):
    first, second, third = (x.result() for x in [arrive(place, 3) for place in range(3)])
    assert first.notes == second.notes == third.notes == ["0", "1", "2"]
    second.say_goodbye()
    second.close()
    assert not first.poll(SECONDS)
    third.close()
    with pytest.raises(DistError, match="rank 0 has lost rank 2"):
        first.poll(SECONDS)
    first.close()


def test_strangers_are_turned_away_and_nothing_is_unpickled(arrive, address, tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    host = arrive(0, 2)
    with pytest.raises(DistError, match="another job is meeting"):
        arrive(1, 2, "other").result()
    with socket.create_connection(address):  # one that stays silent
        for text in (pickle.dumps(Touch()) + b"\n", b"[1]\n", b"[" * rendezvous.NOTE_BYTES):
            with socket.create_connection(address, SECONDS) as stranger:
                stranger.sendall(text)
                assert b"error" in stranger.recv(1000)
        for meeting in (arrive(1, 2).result(), host.result()):
            meeting.close()
    assert not (tmp_path / "unpickled").exists()


def test_it_listens_only_at_the_given_address(address):
    with rendezvous.listen(address) as listener:
        assert listener.getsockname() == address
        with pytest.raises(DistError, match=f"cannot listen at {address}"):
            rendezvous.listen(address)


@pytest.mark.parametrize(
    ("arrivals", "shown"), [([(0, 2), (1, 3)], "number: 2 or 3"), ([(0, 3), (1, 3), (1, 3)], "they are rank 1")]
)
def test_all_hear_of_a_conflict(arrive, arrivals, shown):
    for arrival in [arrive(*x) for x in arrivals]:
        with pytest.raises(DistError, match=shown):
            arrival.result()


@pytest.mark.parametrize(("place", "shown"), [(0, "only 1 of 2 ranks have come"), (1, "nothing has answered")])
def test_the_wait_has_a_limit(address, place, shown):
    with pytest.raises(DistError, match=shown):
        meet(address, Hello("", "rank", 2, place, ""), 0.1)


def test_the_address_comes_from_the_program(monkeypatch):
    for name in ("MASTER_ADDR", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    assert addresses.invitation(None, -1, -1, 5) is None
    assert addresses.invitation("tcp://[::1]:99?rank=1&world_size=2", -1, -1, 5) == (("::1", 99), 1, 2, 5)
    with pytest.raises(ValueError, match="MASTER_ADDR must be set"):
        addresses.invitation(None, 0, 2, 5)
    with pytest.raises(ValueError, match="need a host and a port"):
        addresses.invitation("tcp://:99", 0, 2, 5)
    with pytest.raises(ValueError, match="rank 2 is not one of 2"):
        addresses.invitation(None, 2, 2, 5)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    with pytest.raises(RuntimeError, match="own torchrun .* Use: lazygrad launch --nproc-per-node 2"):
        addresses.invitation(None, 0, 2, 5)
