"""The checkpoint benchmark runs, at a tiny size."""

import sys

from harness.programs import SCRIPTS_DIRECTORY, run_command

TINY_MODEL = (
    "MODEL.BACKBONE.DEPTH=1",
    "MODEL.BACKBONE.EMBED_DIM=32",
    "MODEL.BACKBONE.NUM_HEADS=2",
    "MODEL.SMPL_HEAD.TRANSFORMER_DECODER.depth=1",
)


def test_the_checkpoint_benchmark_runs(baton, tmp_path):
    options = ["--baton", baton.binary, "--ranks", "2", "--directory", tmp_path, *TINY_MODEL]
    script = SCRIPTS_DIRECTORY / "benchmark_checkpoints.py"
    header, _, row = run_command([sys.executable, script, *options]).output.splitlines()

    cells = dict(zip(header.split(" | "), row.split(" | "), strict=True))
    assert float(cells["Peak memory"].split()[0]) > float(cells["Checkpoint"].split()[0]) / 2 > 0
