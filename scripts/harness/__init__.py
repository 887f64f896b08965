"""Runs Baton and the PyTorch reference as separate processes. Nothing here imports PyTorch.

`programs` runs Baton's binaries, `cases` lists the benchmarks, `runners` times one implementation
on a case, `distributed_runners` does so for several ranks, and `report` formats the rounds as a
table. `gpu_checks` holds the parts of `scripts/gpu-check`.
"""
