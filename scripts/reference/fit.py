"""The training loop: steps, validation, logs and checkpoints."""

import json
import time
from pathlib import Path

from safetensors.torch import save_file

from reference.bench import WARMUP_STEP_COUNT
from reference.config import Config
from reference.loader import create_data_loader, list_sample_requests
from reference.trainer import Trainer, compute_learning_rate
from reference.training_context import TrainingContext


class MetricsLogger:
    """Writes scalars to TensorBoard and to metrics.jsonl."""

    def __init__(self, directory: Path) -> None:
        # Imported here, so that the benchmarks run without TensorBoard.
        from torch.utils.tensorboard import SummaryWriter

        self.summary_writer = SummaryWriter(str(directory))
        self.metrics_file = (directory / "metrics.jsonl").open("x", buffering=1)

    def write_scalars(self, step: int, scalars: dict[str, float]) -> None:
        if not scalars:
            return
        for tag, value in scalars.items():
            self.summary_writer.add_scalar(tag, value, step)
        print(json.dumps({"step": step, **scalars}), file=self.metrics_file)

    def close(self) -> None:
        self.summary_writer.close()
        self.metrics_file.close()


def fit(context: TrainingContext) -> dict[str, float | str | None]:
    """Trains from the start. Returns the last metrics, the time without start-up, and memory."""
    config = context.config
    checkpoint_directory = _get_run_directory(config, "CHECKPOINT_DIR")
    logger = MetricsLogger(_get_run_directory(config, "SUMMARY_DIR"))
    train_dataset = context.create_crop_dataset("TRAIN")
    val_dataset = context.create_crop_dataset("VAL")
    steps_per_epoch = max(1, sum(map(len, train_dataset.sources)) // config.global_batch_size)
    total_steps = config.get("GENERAL.TOTAL_STEPS") or config["TRAIN.NUM_EPOCHS"] * steps_per_epoch
    trainer = context.create_trainer()
    train_batches = context.task.create_train_batches(context)
    val_requests = list_sample_requests(val_dataset)
    val_batch_count = config.get("GENERAL.VAL_BATCHES") or len(val_requests)
    val_subset = val_requests[: val_batch_count * config["TRAIN.BATCH_SIZE"]]
    val_subset_loader, val_loader = (
        create_data_loader(val_dataset, requests, context.device)
        for requests in (val_subset, val_requests)
    )

    def is_due(interval_key: str, step: int) -> bool:
        interval = config[f"GENERAL.{interval_key}"]
        return step == total_steps or (interval > 0 and step % interval == 0)

    start = time.perf_counter()
    metrics = trainer.validate(val_subset_loader) if val_requests else {}
    logger.write_scalars(0, metrics)
    step_seconds = []
    for step in range(1, total_steps + 1):
        step_start = time.perf_counter()
        learning_rate = compute_learning_rate(config, step - 1, total_steps)
        logger.write_scalars(
            step, trainer.train_step(train_batches, learning_rate, is_due("LOG_STEPS", step))
        )
        step_seconds.append(time.perf_counter() - step_start)
        if val_requests and is_due("VAL_STEPS", step):
            metrics = trainer.validate(val_loader if step == total_steps else val_subset_loader)
            logger.write_scalars(step, metrics)
        if is_due("CHECKPOINT_STEPS", step):
            _save_checkpoint(trainer, checkpoint_directory / f"step-{step:08}")
    logger.close()

    seconds = time.perf_counter() - start
    if steady_step_seconds := step_seconds[WARMUP_STEP_COUNT:]:
        # The warmup steps, which compile, are counted at the mean time of the later steps.
        mean_step_seconds = sum(steady_step_seconds) / len(steady_step_seconds)
        seconds += WARMUP_STEP_COUNT * mean_step_seconds - sum(step_seconds[:WARMUP_STEP_COUNT])
    return {**metrics, "seconds_without_start_up": seconds, **context.get_resource_usage()}


def _get_run_directory(config: Config, key: str) -> Path:
    """A sibling of Baton's run directory for the same config."""
    directory = Path(config[f"GENERAL.{key}"]) / f"{config['GENERAL.RUN_NAME']}-reference"
    if directory.exists() and any(directory.iterdir()):
        raise FileExistsError(f"{directory} is not empty, and the reference cannot resume a run")
    return directory


def _save_checkpoint(trainer: Trainer, directory: Path) -> None:
    directory.mkdir(parents=True)
    save_file(trainer.model.get_checkpoint_tensors(), directory / "model.safetensors")
    save_file(trainer.get_optimizer_tensors(), directory / "optimizer.safetensors")
    if trainer.ema_state:
        ema_state = {name: value.contiguous() for name, value in trainer.ema_state.items()}
        save_file(ema_state, directory / "ema.safetensors")
