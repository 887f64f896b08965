"""The PyTorch reference: Baton's tasks in PyTorch, for benchmarks and parity tests.

`config` reads the tree that `baton config --json` prints, and `execution_modes` lists the ways to
run it. Data flows from `sources` through `augment` and `crops` to `loader`. `trainer` implements
one training step over `model`, `body` and `losses`, which `captured_step` replays as a CUDA graph;
`bench` times it and `fit` runs the training loop. `commands` has the equivalents of `eval`,
`predict` and the other commands.
"""
