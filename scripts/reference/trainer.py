"""One training step, from a batch on the host to updated weights."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from reference.captured_step import CapturedStep
from reference.config import Config
from reference.crops import PER_IMAGE_EPSILON
from reference.execution_modes import ExecutionMode
from reference.fine_tuning import list_parameter_groups
from reference.network import Network
from reference.optimizer import create_optimizer, set_learning_rate

Batch = dict[str, Tensor]


def compute_learning_rate(config: Config, step: int, total_steps: int) -> float:
    """Returns the learning rate of the zero-based update `step`."""
    learning_rate, min_rate = config["TRAIN.LR"], config["TRAIN.MIN_LR"]
    match config["TRAIN.SCHEDULE"]:
        case "constant":
            pass
        case "cosine":
            cosine = math.cos(math.pi * step / total_steps)
            learning_rate = min_rate + (learning_rate - min_rate) * 0.5 * (1 + cosine)
        case "step":
            decay_count = sum(milestone <= step for milestone in config["TRAIN.LR_STEPS"])
            learning_rate = max(min_rate, learning_rate * config["TRAIN.LR_GAMMA"] ** decay_count)
        case other:
            raise ValueError(f"the reference does not support TRAIN.SCHEDULE {other}")
    if config["TRAIN.WARMUP"]:
        learning_rate *= min(1, (step + 1) / max(1, config["TRAIN.WARMUP_STEPS"]))
    return learning_rate


def _select_autocast_dtype(
    config: Config, execution_mode: ExecutionMode, device: torch.device
) -> torch.dtype | None:
    """Returns the autocast dtype, or None for full precision."""
    if not config["GENERAL.MIXED_PRECISION"]:
        return None
    if device.type == "cuda":
        return torch.bfloat16 if execution_mode.tuned else torch.float16
    # Emulated bf16 is several times slower than fp32, which would bias ratios toward Baton.
    features = torch.cpu.get_capabilities()
    has_native_bf16 = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.bfloat16 if execution_mode.tuned and has_native_bf16 else None


class Trainer:
    """A task's subclass implements `compute_loss_terms`, and `compute_metrics` for validation."""

    def __init__(
        self,
        config: Config,
        execution_mode: ExecutionMode,
        device: torch.device,
        dtype: torch.dtype,
        create_model: Callable[[Config], Network],
        loss_weights: dict[str, float],
    ) -> None:
        """`loss_weights` holds the weight of each loss term, by name."""
        if any(entry["LOSS_WEIGHT"] is not None for entry in config["DATASETS.TRAIN"].values()):
            raise ValueError("the reference does not support a dataset's LOSS_WEIGHT")
        if config["MODEL.BACKBONE.FREEZE_STEPS"] and (
            execution_mode.captures_step or config["GENERAL.NUM_GPUS"] > 1
        ):
            raise ValueError("the reference supports FREEZE_STEPS only on one rank, without graphs")
        torch.manual_seed(config["GENERAL.SEED"])
        self.config = config
        self.execution_mode = execution_mode
        self.device = device
        self.dtype = dtype
        with device:
            self.model = create_model(config).to(device, dtype).train()
        if execution_mode.tuned:
            self.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.network: nn.Module = self.model
        if config["GENERAL.NUM_GPUS"] > 1:
            # A tuned mode neither copies gradients out of the buckets nor broadcasts buffers.
            self.network = nn.parallel.DistributedDataParallel(
                self.model,
                gradient_as_bucket_view=execution_mode.tuned,
                broadcast_buffers=not execution_mode.tuned,
            )
        trainable = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        discriminator_names = [name for name in trainable if name.startswith("discriminator.")]
        model_names = [name for name in trainable if name not in discriminator_names]
        self.parameters: list[Tensor] = [trainable[name] for name in model_names]
        # The second optimizer is the discriminator's, which the task's subclass steps.
        self.optimizers = [
            create_optimizer(
                config, list_parameter_groups(config, self.model, names), execution_mode
            )
            for names in (model_names, discriminator_names)
            if names
        ]
        self.backbone_parameters = [p for p in self.model.backbone.parameters() if p.requires_grad]
        self.step_count = 0
        self.optimizer = self.optimizers[0]
        self.autocast_dtype = _select_autocast_dtype(config, execution_mode, device)
        self.scaler = torch.GradScaler(device.type, enabled=self.autocast_dtype == torch.float16)

        # Views of the model's own memory, so they follow every update.
        self.state = {k: v for k, v in self.model.state_dict().items() if v.is_floating_point()}
        self.update_count = 0
        self.ema_state = {k: v.clone() for k, v in self.state.items() if config["TRAIN.EMA"]}

        def create_constant(values: list[float]) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=device)

        self.term_names = list(loss_weights)
        self.loss_weights = create_constant(list(loss_weights.values()))
        self.image_mean = create_constant(config["MODEL.IMAGE_MEAN"])[:, None, None]
        self.image_std = create_constant(config["MODEL.IMAGE_STD"])[:, None, None]
        self.normalizes_per_image = config["TRAIN.NORMALIZE_PER_IMAGE"]

        self.copy_stream = (
            torch.cuda.Stream() if execution_mode.tuned and device.type == "cuda" else None
        )
        self.objective: Callable[[Batch], tuple[Tensor, Tensor]] = self._compute_objective
        if execution_mode.compile_mode:
            self.objective = torch.compile(
                self._compute_objective, mode=execution_mode.compile_mode, dynamic=False
            )
        self.captured_step = None
        if execution_mode.captures_step:
            compute_step = partial(self._compute_step, measure_norm=False)
            self.captured_step = CapturedStep(compute_step, self._clear_gradients)

    def compute_loss_terms(self, batch: Batch) -> Tensor:
        """Returns the unweighted loss terms."""
        raise NotImplementedError

    def compute_metrics(self, batches: Iterable[Batch]) -> dict[str, float]:
        raise NotImplementedError

    def forward(self, images: Tensor, *extra_inputs: Batch) -> list[Tensor]:
        """Returns the model's outputs, in the dtype of the weights."""
        if self.execution_mode.tuned:
            images = self._normalize_images(images)
        with self.autocast():
            return [output.to(self.dtype) for output in self.network(images, *extra_inputs)]

    def autocast(self) -> torch.autocast:
        return torch.autocast(
            self.device.type, self.autocast_dtype, self.autocast_dtype is not None
        )

    def train_step(
        self, batches: Iterator[Batch], learning_rate: float, log: bool = False
    ) -> dict[str, float]:
        """Trains on the next TRAIN.ACCUMULATE batches. With `log`, returns the scalars by tag."""
        for optimizer in self.optimizers:
            set_learning_rate(optimizer, learning_rate)
        if freeze_steps := self.config["MODEL.BACKBONE.FREEZE_STEPS"]:
            for parameter in self.backbone_parameters:
                parameter.requires_grad_(self.step_count >= freeze_steps)
        self.step_count += 1
        uploads = (
            self._upload_batch(next(batches)) for _ in range(self.config["TRAIN.ACCUMULATE"])
        )
        if self.captured_step:
            metrics = dict(self.captured_step.run_step(list(uploads)))
        else:
            metrics = self._compute_step(uploads, measure_norm=log)
        if not log:
            return {}
        if "grad_norm" not in metrics:
            # A graph without clipping computes no norm, and leaves the gradients unchanged.
            gradients = [p.grad for p in self.parameters if p.grad is not None]
            metrics["grad_norm"] = torch.nn.utils.get_total_norm(gradients)
        terms = metrics.pop("terms")
        scalars = {
            "loss": (terms @ self.loss_weights).item(),
            "lr": learning_rate,
            **dict(zip(self.term_names, terms.tolist(), strict=True)),
            **{name: value.item() for name, value in metrics.items()},
        }
        return {f"train/{name}": value for name, value in scalars.items()}

    @torch.no_grad()
    def validate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Returns the metrics by tag, computed with the EMA weights if there are any."""
        self.model.eval()
        self._swap_ema_weights()
        metrics = self.compute_metrics(map(self._upload_batch, batches))
        self._swap_ema_weights()
        self.model.train()
        return metrics

    def get_optimizer_tensors(self) -> dict[str, Tensor]:
        """Returns the optimizers' state under the names of Baton's checkpoints."""
        return {
            f"{name}.{state_name}": value.contiguous()
            for name, parameter in self.model.named_parameters()
            for optimizer in self.optimizers
            for state_name, value in optimizer.state.get(parameter, {}).items()
            if state_name != "step"
        }

    def _upload_batch(self, batch: Batch) -> Batch:
        if self.copy_stream is None:
            return {
                name: value.to(self.device, self.dtype if value.is_floating_point() else None)
                for name, value in batch.items()
            }
        # On its own stream the copy overlaps the step before it.
        with torch.cuda.stream(self.copy_stream):
            batch = {
                name: value.to(self.device, non_blocking=True) for name, value in batch.items()
            }
        compute_stream = torch.cuda.current_stream()
        compute_stream.wait_stream(self.copy_stream)
        for value in batch.values():
            value.record_stream(compute_stream)
        return batch

    def _normalize_images(self, pixels: Tensor) -> Tensor:
        """Maps uint8 `[batch, size, size, 3]` to `[batch, 3, size, size]`, still channels last."""
        images = pixels.permute(0, 3, 1, 2).to(self.dtype).div_(255)
        if self.normalizes_per_image:
            std, mean = torch.std_mean(images, dim=(2, 3), correction=0, keepdim=True)
            return images.sub_(mean).div_(std + PER_IMAGE_EPSILON)
        return images.sub_(self.image_mean).div_(self.image_std)

    def _compute_objective(self, batch: Batch) -> tuple[Tensor, Tensor]:
        terms = self.compute_loss_terms(batch)
        return (terms * self.loss_weights).sum(), terms.detach()

    def _clear_gradients(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def _compute_step(self, batches: Iterable[Batch], measure_norm: bool) -> dict[str, Tensor]:
        """Runs a step on the device. Returns the unweighted `terms` and the update's metrics.

        In a tuned mode nothing here may read a tensor on the host, or it could not be captured.
        """
        accumulate = self.config["TRAIN.ACCUMULATE"]
        self._clear_gradients()
        terms = torch.zeros_like(self.loss_weights)
        for batch in batches:
            loss, batch_terms = self.objective(batch)
            # HMR projects check every loss, which makes the host wait for the device.
            if not self.execution_mode.tuned and loss.isnan():
                raise FloatingPointError("the loss is NaN")
            terms.add_(batch_terms, alpha=1 / accumulate)
            self.scaler.scale(loss / accumulate).backward()
        return {"terms": terms, **self._update_weights(measure_norm)}

    def _update_weights(self, measure_norm: bool) -> dict[str, Tensor]:
        """Returns metrics by name: `grad_norm`, before clipping, if it clips or `measure_norm`."""
        max_norm, metrics = self.config.max_gradient_norm, {}
        if max_norm < math.inf or measure_norm:
            self.scaler.unscale_(self.optimizer)
            metrics["grad_norm"] = nn.utils.clip_grad_norm_(self.parameters, max_norm, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.ema_state:
            # A captured graph keeps the weight of its capture; only benchmarks use one.
            self.update_count += 1
            weight = max(1 - self.config["TRAIN.EMA"], 9 / (10 + self.update_count))
            torch._foreach_lerp_(list(self.ema_state.values()), list(self.state.values()), weight)
        return metrics

    def _swap_ema_weights(self) -> None:
        for name, ema_value in self.ema_state.items():
            current = self.state[name].clone()
            self.state[name].copy_(ema_value)
            ema_value.copy_(current)
