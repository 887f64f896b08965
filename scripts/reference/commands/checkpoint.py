"""Loads the weights of Baton's latest checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from torch import nn

from reference.training_context import TrainingContext

INITIALIZERS = ("kaiming_normal_", "kaiming_uniform_", "xavier_uniform_", "normal_")


@contextmanager
def use_checkpoint_weights(context: TrainingContext) -> Iterator[None]:
    """Models created in this context load the weights. A tuned mode skips their initialization."""
    run_directory = (
        Path(context.config["GENERAL.CHECKPOINT_DIR"]) / context.config["GENERAL.RUN_NAME"]
    )
    context.config["MODEL"]["WEIGHTS"] = str(max(run_directory.glob("step-*/model.safetensors")))
    no_op_initializers = {
        name: lambda *_, **__: None for name in INITIALIZERS if context.execution_mode.tuned
    }
    with patch.dict(vars(nn.init), no_op_initializers):
        yield
