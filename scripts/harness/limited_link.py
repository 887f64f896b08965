"""Two network namespaces that a rate-limited veth pair joins. It needs root."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.programs import Command, run_command

INTERFACE = "wire"
# From the range that is reserved for benchmarks. They exist only inside the namespaces.
ADDRESSES = ("198.18.0.1", "198.18.0.2")
# TCP's payload in a full Ethernet frame.
PAYLOAD_FRACTION = 1448 / 1514


@dataclass(frozen=True)
class LimitedLink:
    namespaces: tuple[str, str]
    # Replaces ssh for mpirun.
    launch_agent: Path

    def set_rate(self, payload_bytes_per_second: float) -> None:
        """Limits each direction."""
        rate = f"{8 * payload_bytes_per_second / PAYLOAD_FRACTION:.0f}bit"
        for namespace in self.namespaces:
            qdisc = f"qdisc replace dev {INTERFACE} root tbf rate {rate} burst 256kb latency 50ms"
            run_command(["tc", "-netns", namespace, *qdisc.split()])

    def create_mpi_command(self, command: Command) -> Command:
        """Runs `command` as one rank in each namespace, each on half of this process's cores."""
        cores = sorted(os.sched_getaffinity(0))
        half = max(len(cores) // 2, 1)
        first_rank, second_rank = (
            ["-n", "1", "--host", address, "taskset", "-c", ",".join(map(str, subset)), *command]
            for address, subset in zip(ADDRESSES, (cores[:half], cores[-half:]), strict=True)
        )
        return [
            *("ip", "netns", "exec", self.namespaces[0], "mpirun", "--allow-run-as-root"),
            *("--bind-to", "none", "--mca", "plm_rsh_agent", self.launch_agent),
            *("--mca", "pml", "ob1", "--mca", "btl", "tcp,self"),
            *(*first_rank, ":", *second_rank),
        ]


@contextmanager
def create_link(directory: Path) -> Iterator[LimitedLink]:
    """The link starts without a limit. Deleting the namespaces also deletes the veth pair."""
    first, second = (f"baton-{os.getpid()}-{node}" for node in range(2))
    with ExitStack() as stack:
        for namespace in (first, second):
            run_command(["ip", "netns", "add", namespace])
            stack.callback(run_command, ["ip", "netns", "delete", namespace])
        pair = f"name {INTERFACE} netns {first} type veth peer name {INTERFACE} netns {second}"
        run_command(["ip", "link", "add", *pair.split()])
        for namespace, address in zip((first, second), ADDRESSES, strict=True):
            for arguments in (
                f"address add {address}/30 dev {INTERFACE}",
                f"link set dev {INTERFACE} up",
                "link set dev lo up",
            ):
                run_command(["ip", "-netns", namespace, *arguments.split()])
        # With a host name of its own, the second namespace is another node.
        launch_agent = directory / "launch-agent"
        launch_agent.write_text(
            "#!/bin/bash\nshift\n"
            f'exec ip netns exec {second} unshare --uts bash -c "hostname second; $*"\n'
        )
        launch_agent.chmod(0o755)
        yield LimitedLink((first, second), launch_agent)
