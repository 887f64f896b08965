"""Runs ProHMR, HMR 2.0 and HaMeR configs, with only paths, sizes and run length overridden."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from harness.programs import Baton
from upstream_files import Project

UPSTREAM_CONFIG_NAMES = {
    "prohmr": "prohmr.yaml",
    "hmr2": "hmr2_dumped_model_config.yaml",
    "hamer": "hamer_vit_transformer.yaml",
}
VIT = "BACKBONE: {DEPTH: 2, EMBED_DIM: 64, NUM_HEADS: 2}"
DECODER = "{TRANSFORMER_DECODER: {depth: 2, heads: 2, dim: 128, mlp_dim: 128, dim_head: 32}}"
MODELS = {
    "prohmr": "BACKBONE: {NUM_LAYERS: 18}, FLOW: {NUM_LAYERS: 2, LAYER_HIDDEN_FEATURES: 64}",
    "hmr2": f"{VIT}, SMPL_HEAD: {DECODER}",
    "hamer": f"{VIT}, MANO_HEAD: {DECODER}",
}
BATCH_SIZE = 8


@dataclass(frozen=True)
class Run:
    baton: Baton
    project: Project
    model_name: str
    directory: Path
    # Upstream's config file. None selects Baton's preset.
    upstream_config: Path | None = None

    def run_baton(
        self, *overrides: str, subcommand: tuple[str, ...] = ()
    ) -> subprocess.CompletedProcess[str]:
        config = self.upstream_config or f"{self.model_name}.yaml"
        arguments = [
            # The experiment's base file is not in BATON_DATA.
            *(["~default.yaml"] if self.upstream_config and self.model_name == "hamer" else []),
            *getattr(self.project, f"list_{self.model_name}_overrides")(),
            f"MODEL={{IMAGE_SIZE: 64, {MODELS[self.model_name]}}}",
            "MODEL.BACKBONE.PRETRAINED_WEIGHTS=null",
            f"TRAIN.BATCH_SIZE={BATCH_SIZE}",
            "GENERAL={RUN_NAME: run, NUM_GPUS: 1, NUM_WORKERS: 1, LOG_STEPS: 1}",
            f"GENERAL.CHECKPOINT_DIR={self.directory}/checkpoints",
            f"GENERAL.SUMMARY_DIR={self.directory}/logs",
        ]
        return subprocess.run(
            self.baton.create_command(config, *arguments, *overrides, subcommand=subcommand),
            env=os.environ | {"XDG_CACHE_HOME": str(self.project.directory / "cache")},
            capture_output=True,
            text=True,
        )

    def train(self, total_steps: int, *overrides: str) -> str:
        """Trains until `total_steps`, and returns stderr."""
        result = self.run_baton(f"GENERAL.TOTAL_STEPS={total_steps}", *overrides)
        assert result.returncode == 0, result.stderr
        return result.stderr

    def get_checkpoint_path(self, step: int, name: str) -> Path:
        return self.directory / "checkpoints" / "run" / f"step-{step:08}" / f"{name}.safetensors"

    def load_tensors(self, step: int, name: str = "model") -> dict[str, Tensor]:
        return load_file(self.get_checkpoint_path(step, name))

    def read_metric(self, tag: str) -> list[float]:
        lines = (self.directory / "logs" / "run" / "metrics.jsonl").read_text().splitlines()
        return [entry[tag] for entry in map(json.loads, lines) if tag in entry]
