"""A process manager for a job of one process. It runs as a script, with a socket to that process as its input.

MPICH tells processes apart by their job's name and their rank. All that start without mpiexec are rank 0 of a job
named "0", so they cannot connect to each other. This gives each a name of its own, over the PMI-1 protocol: a line of
`key=value` words asks, and another answers. It is no thread, since MPI starts and ends while Python's threads are held.
"""

from __future__ import annotations

import os
import socket

REPLIES = {
    "init": "response_to_init rc=0 pmi_version=1 pmi_subversion=1",
    "get_maxes": "maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024",
    "get_appnum": "appnum rc=0 appnum=0",
    "get_universe_size": "universe_size rc=0 size=1",
    "get_my_kvsname": f"my_kvsname rc=0 kvsname=lazygrad_{os.urandom(12).hex()}",
    "barrier_in": "barrier_out",
    "put": "put_result rc=0",
    "finalize": "finalize_ack rc=0",
}


def serve(connection: socket.socket) -> None:
    """Answer until the other end closes, or asks for what one process cannot have, such as starting others."""
    values = {"PMI_process_mapping": "(vector,(0,1,1))"}
    for line in connection.makefile():
        words = {key: value for key, _, value in (word.partition("=") for word in line.split())}
        command, key = words.get("cmd"), words.get("key", "")
        if command == "put":
            values[key] = words["value"]
        if command == "get":
            reply = f"get_result rc=0 value={values[key]}" if key in values else "get_result rc=1"
        elif command in REPLIES:
            reply = REPLIES[command]
        else:
            return
        connection.sendall(f"cmd={reply}\n".encode())


if __name__ == "__main__":
    serve(socket.socket(fileno=0))
