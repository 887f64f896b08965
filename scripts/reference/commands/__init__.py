"""Equivalents of Baton's other commands. Each is a module with a `run_subcommand` function."""

import os
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

from reference.training_context import TrainingContext

COMMANDS = ("eval", "predict", "export", "check", "pack")


def run_command(context: TrainingContext, arguments: Namespace) -> dict[str, object]:
    """Returns the command's measurements, its time excluding imports, and its peak memory."""
    command = import_module(f"{__name__}.{arguments.mode}")
    for module in ("cv2", context.task.__name__):
        import_module(module)
    start = time.perf_counter()
    measurements = command.run_subcommand(context, arguments) or {}
    return {
        **measurements,
        "seconds_without_start_up": time.perf_counter() - start,
        **context.get_resource_usage(),
    }


def create_thread_pool() -> ThreadPoolExecutor:
    """One thread per core. OpenCV releases the GIL, and threads need not copy their results."""
    import_module("cv2").setNumThreads(0)
    return ThreadPoolExecutor(len(os.sched_getaffinity(0)))
