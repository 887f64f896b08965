"""The parts of the PyTorch reference's `graphs` execution mode that a CPU can run."""

from dataclasses import replace
from itertools import repeat

import pytest
import torch

import test_parity_heads as heads
from harness.programs import write_config
from parity import TRAINING_SETTINGS
from parity_drop_path import DROP_PATH_VIT
from reference import trainer as trainer_module
from reference.config import Config
from reference.execution_modes import EXECUTION_MODES
from reference.flow import Flow
from reference.model import create_mean_parameters
from reference.noise_source import NoiseSource
from reference.training_context import TrainingContext


class EagerStep:
    """A `CapturedStep` that never captures."""

    def __init__(self, compute_step, _clear_gradients):
        self.run_step = compute_step


def resolve_config(baton, settings, directory):
    return Config(baton.resolve_config(write_config(directory / "run.toml", settings)))


@pytest.mark.parametrize(
    "training_settings",
    [TRAINING_SETTINGS["adamw"], TRAINING_SETTINGS["sgd"], {}],
    ids=["clipped-adamw", "sgd", "adamw"],
)
def test_the_capturable_step_matches_the_tuned_mode(
    baton, inputs, mocap, tmp_path, monkeypatch, training_settings
):
    monkeypatch.setattr(trainer_module, "CapturedStep", EagerStep)
    settings = (
        inputs
        | mocap
        | DROP_PATH_VIT
        | heads.create_decoder_settings("SMPL_HEAD")
        | training_settings
    )
    config = resolve_config(baton, settings, tmp_path)

    def train_model(execution_mode):
        context = TrainingContext(
            config, replace(execution_mode, compile_mode=None), torch.device("cpu")
        )
        trainer = context.create_trainer()
        batches = repeat(next(heads.create_seeded_batches(context)[0]))
        return [
            trainer.train_step(batches, learning_rate, log=True)
            for learning_rate in (1e-3, 1e-5, 3e-4, 1e-3)
        ]

    for actual, expected in zip(
        *map(train_model, (EXECUTION_MODES["graphs"], EXECUTION_MODES["tuned"])), strict=True
    ):
        assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("labeled", [[1, 0, 1, 1, 0], [1, 1, 1, 1, 1], [0, 0, 0, 0, 0]], ids=str)
def test_the_compiled_flow_masks_the_rows_that_the_eager_one_selects(
    baton, inputs, tmp_path, labeled
):
    config = resolve_config(baton, inputs | heads.FLOW | {"MODEL.FLOW.NUM_LAYERS": 1}, tmp_path)

    def compute_tensors(is_compiled):
        torch.manual_seed(0)
        flow = Flow(config, 6, create_mean_parameters(is_hand=False)).double()
        targets, context = torch.randn(5, 144).double(), torch.randn(5, 6).double()
        noise = NoiseSource(training=True, uniform=torch.rand(5, 1000).double())
        # `fullgraph` rejects anything whose shape or control flow depends on the data.
        forward = torch.compile(flow, backend="aot_eager", fullgraph=True) if is_compiled else flow
        outputs = forward(context, targets, torch.tensor(labeled).double(), noise, None)
        sum(output.square().mean() for output in outputs).backward()
        statistics = [buffer for name, buffer in flow.named_buffers() if ".running_" in name]
        return outputs, statistics, [parameter.grad for parameter in flow.parameters()]

    torch.testing.assert_close(compute_tensors(True), compute_tensors(False))
