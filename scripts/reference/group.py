"""Runs the reference as several CPU ranks on one node, with gloo (Linux)."""

import ctypes
import os
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import distributed

CLONE_NEWNET = 0x40000000


def run_ranks(
    world_size: int, function: Callable[[], None], interface: str, namespaces: Sequence[str]
) -> None:
    """Calls `function` in `world_size` processes, of which this one is rank 0.

    Call it before the first tensor operation: PyTorch's threads do not survive a fork.
    The ranks connect over `interface`, each in its network namespace if `namespaces` names any.
    """
    if world_size == 1:
        return function()
    directory = tempfile.mkdtemp(prefix="baton-reference-")
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    child_pids = []
    for rank in range(1, world_size):
        if child_pid := os.fork():
            child_pids.append(child_pid)
            continue
        try:
            _run_rank(rank, world_size, directory, function, namespaces)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    try:
        _run_rank(0, world_size, directory, function, namespaces)
    finally:
        shutil.rmtree(directory)
    statuses = [os.waitpid(child_pid, 0)[1] for child_pid in child_pids]
    if any(statuses):
        sys.exit(f"a child rank failed: wait statuses {statuses}")


def _run_rank(
    rank: int,
    world_size: int,
    directory: str,
    function: Callable[[], None],
    namespaces: Sequence[str],
) -> None:
    # The cores are divided evenly among the ranks, as in Baton.
    cores = sorted(os.sched_getaffinity(0))
    start, end = (index * len(cores) // world_size for index in (rank, rank + 1))
    local_cores = cores[start : max(end, start + 1)]
    os.sched_setaffinity(0, local_cores)
    torch.set_num_threads(len(local_cores))
    if namespaces:
        _enter_network_namespace(namespaces[rank])
    distributed.init_process_group(
        "gloo", f"file://{directory}/store", rank=rank, world_size=world_size
    )
    function()
    distributed.destroy_process_group()


def _enter_network_namespace(name: str) -> None:
    with Path("/run/netns", name).open() as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), f"cannot enter the network namespace {name}")


def is_rank_zero() -> bool:
    return not distributed.is_initialized() or distributed.get_rank() == 0


def broadcast_flag(value: bool) -> bool:
    """Returns rank 0's `value` on every rank."""
    if not distributed.is_initialized():
        return value
    flag = torch.tensor(int(value))
    distributed.broadcast(flag, 0)
    return bool(flag)
