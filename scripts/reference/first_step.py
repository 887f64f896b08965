"""Runs the reference up to its first step, for the start-up benchmarks."""

import sys
from pathlib import Path

import torch

from reference.training_context import TrainingContext


def run_first_step(context: TrainingContext, resume: bool) -> None:
    """Logs the step as Baton does. With `resume`, saves a checkpoint for the next call."""
    checkpoint_path = Path(context.config["GENERAL.CHECKPOINT_DIR"]).with_suffix(".reference.pt")
    batches, trainer = context.task.create_train_batches(context), context.create_trainer()
    if checkpoint_path.exists():
        state = torch.load(checkpoint_path)
        trainer.model.load_state_dict(state["model"])
        trainer.optimizer.load_state_dict(state["optimizer"])
    trainer.train_step(batches, context.config["TRAIN.LR"], log=True)
    if resume and not checkpoint_path.exists():
        checkpoint_path.parent.mkdir(parents=True, exist_ok=True)
        state = {"model": trainer.model.state_dict(), "optimizer": trainer.optimizer.state_dict()}
        torch.save(state, checkpoint_path)
    print("step 1/1", file=sys.stderr, flush=True)
