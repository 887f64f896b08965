"""Starts the programs of a check. The scheduler enforces the timeout and kills what remains."""

import os
import shlex
import socket
import subprocess
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed

from harness.programs import Command, get_python_environment


def run_program(
    command: Command, environment: Mapping[str, str] | None = None, expected_status: int = 0
) -> str:
    """Returns stdout and stderr together, and echoes them so that a timeout loses no output."""
    print(f"$ {shlex.join(map(str, command))}", flush=True)
    lines = []
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=get_python_environment() | {"PYTHONUNBUFFERED": "1", **(environment or {})},
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
    output = "".join(lines)
    assert process.returncode == expected_status, (
        f"exit status {process.returncode}, expected {expected_status}: {output[-500:].strip()}"
    )
    return output


def run_two_ranks(command: Command, node_count: int) -> int:
    """Returns the number of GPUs used. Two GPUs communicate by whatever NCCL selects.

    Two ranks share a single GPU over sockets, which NCCL allows if their host identifiers differ.
    """
    devices = list_visible_devices()[:2]
    shares_gpu = len(devices) == 1
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # Baton listens one port above MASTER_PORT.
        port = listener.getsockname()[1] - 1
    common_environment = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": str(2 // node_count),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_RAS_ENABLE": "0",
    }

    def run_rank(rank: int) -> None:
        environment = {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank if node_count == 1 else 0),
            "CUDA_VISIBLE_DEVICES": ",".join(devices),
        }
        if shares_gpu or node_count > 1:
            environment["NCCL_HOSTID"] = f"host{rank}"
        if shares_gpu:
            environment["NCCL_IB_DISABLE"] = "1"
        elif node_count > 1:
            environment["CUDA_VISIBLE_DEVICES"] = devices[rank]
        run_program(command, common_environment | environment)

    # Not a `with` block, which would wait for a rank that is blocked on its failed peer.
    executor = ThreadPoolExecutor(2)
    for future in as_completed([executor.submit(run_rank, rank) for rank in range(2)]):
        future.result()
    return len(devices)


def list_visible_devices() -> list[str]:
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return visible.split(",")
    if os.environ.get("BATON_HOST_EXECUTOR"):
        return ["0"]
    return run_program(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]).split()


def get_first_visible_device() -> str:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
