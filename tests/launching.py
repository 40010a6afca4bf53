"""Running upweight in other processes. They fork from one that has already imported torch."""

import multiprocessing
import os
import socket
import sys
from multiprocessing import forkserver
from unittest.mock import patch

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["preloaded"])
PATIENCE = 300
"""Seconds after which a process counts as hung."""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(work, *arguments, count=2):
    """Run `work` as torchrun would. Returns what each process returned or raised, or None."""
    # Before Python 3.13, the server looks for what it preloads without this process's sys.path.
    # These processes compute on the CPU, and CUDA, which bitsandbytes starts, survives no fork.
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path), CUDA_VISIBLE_DEVICES=""):
        forkserver.ensure_running()
    port = free_port()
    pipes = [FORKS.Pipe(duplex=False) for _ in range(count)]
    workers = [
        FORKS.Process(target=_as_rank, args=(rank, count, port, sender, work, arguments))
        for rank, (_, sender) in enumerate(pipes)
    ]
    try:
        for worker, (_, sender) in zip(workers, pipes, strict=True):
            worker.start()
            sender.close()
        return [_outcome(receiver) for receiver, _ in pipes]
    finally:
        for worker in workers:
            worker.kill()
            worker.join()


def _outcome(receiver):
    assert receiver.poll(PATIENCE), "a process hangs"
    try:
        return receiver.recv()
    except EOFError:
        return None


def _as_rank(rank, count, port, sender, work, arguments):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in (place | address).items()})
    try:
        import preloaded  # noqa: F401 (The server ignores a failure to import it.)

        sender.send(work(*arguments))
    except BaseException as error:
        sender.send(error)
        raise
