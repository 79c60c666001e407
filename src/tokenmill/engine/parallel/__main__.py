"""Runs a rank in a process of its own, on the engine's machine."""

import os
from multiprocessing.connection import Connection

from tokenmill.engine.child import run_as_child


def main(connection: Connection) -> None:
    from tokenmill.engine.parallel.rank import Rank

    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    rank = Rank("127.0.0.1")
    while True:
        connection.send(rank.handle(*connection.recv()))


if __name__ == "__main__":
    run_as_child(main)
