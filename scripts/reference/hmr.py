"""The PyTorch reference of the `hmr` task."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.data import default_collate

from reference.body import KeypointBody, MeshBody, read_body_model
from reference.camera import compute_translation, has_full_image_camera, project_with_intrinsics
from reference.config import Config
from reference.geometry import convert_6d_to_matrix, convert_axis_angle_to_matrix, project_points
from reference.loader import WeightedSampler, create_data_loader
from reference.losses import (
    LOSS_TERMS,
    Prediction,
    compute_hinge_sines,
    compute_orthogonality_loss,
    compute_supervised_losses,
)
from reference.metrics import MetricAccumulator
from reference.model import Hmr
from reference.trainer import Batch, Trainer
from reference.training_context import TrainingContext

# Entries of a batch that replace PyTorch's random numbers. See `Hmr.forward`.
RANDOM_INPUTS = ("uniform", "drop_path_mask", "latents")


def _get_loss_weights(config: Config) -> dict[str, float]:
    """Returns the loss weights, by the name under which each term is logged."""
    names = list(LOSS_TERMS)
    if config.get("MODEL.FLOW"):
        names += [*(f"{term}_exp" for term in LOSS_TERMS), "orthogonal", "nll"]
    pose = "hand_pose" if config.get("MODEL.MANO_HEAD") else "body_pose"
    weights = {
        name.replace("body_pose", pose): config[f"LOSS_WEIGHTS.{name.upper()}"] for name in names
    }
    if weight := config.get("LOSS_WEIGHTS.VERTICES"):
        weights["vertices"] = weight
    if weight := config.get("LOSS_WEIGHTS.JOINT_LIMITS"):
        weights["joint_limits"] = weight
    if weight := config["LOSS_WEIGHTS.ADVERSARIAL"]:
        weights["adversarial"] = weight / (config.get("TRAIN.SUMMED_BATCH_SIZE") or 1)
    return weights


class HmrTrainer(Trainer):
    """For a discriminator, a batch also has `real_pose` and `real_betas`."""

    model: Hmr

    def __init__(self, context: TrainingContext, dtype: torch.dtype) -> None:
        config = context.config
        # Ignoring one of these would compare two different training setups.
        for key in (
            "SMPL.MEAN_PARAMS",
            "MANO.MEAN_PARAMS",
            "SMPL.JOINT_REGRESSOR_EXTRA",
            "SMPL.UPDATE_HIPS",
        ):
            if config.get(key):
                raise ValueError(f"the reference does not support {key}")
        self.adversarial_weight = config["LOSS_WEIGHTS.ADVERSARIAL"]
        if self.adversarial_weight and config["GENERAL.NUM_GPUS"] > 1:
            raise ValueError("the reference supports ADVERSARIAL only with GENERAL.NUM_GPUS = 1")
        super().__init__(
            config, context.execution_mode, context.device, dtype, Hmr, _get_loss_weights(config)
        )
        body_class = KeypointBody if context.execution_mode.tuned else MeshBody
        body_arrays = read_body_model(_get_body_model_path(context), self.model.beta_count)
        self.body = body_class(body_arrays, dtype).to(context.device)
        self.mesh_body = self.body if config.get("LOSS_WEIGHTS.VERTICES") else None
        if self.mesh_body and context.execution_mode.tuned:
            self.mesh_body = KeypointBody(body_arrays, dtype, keeps_mesh=True).to(context.device)
        self.poses_labels = bool(config.get("EXTRA.POSED_KEYPOINTS_3D"))
        self.has_full_image_camera = has_full_image_camera(config)
        self.projection_parameters = config["EXTRA.FOCAL_LENGTH"], config["MODEL.IMAGE_SIZE"]
        self.pelvis_index = config["EXTRA.PELVIS_IND"]
        # For each batch of a step: the predicted rotations and betas, then the real pose and betas.
        self.discriminator_inputs: list[tuple[Tensor, ...]] = []
        self.compute_discriminator_loss = self._compute_discriminator_loss
        if context.execution_mode.compile_mode:
            self.compute_discriminator_loss = torch.compile(
                self.compute_discriminator_loss,
                mode=context.execution_mode.compile_mode,
                dynamic=False,
            )

    def compute_loss_terms(self, batch: Batch) -> Tensor:
        hypotheses, flow_terms = self.predict(batch)
        terms = self._compute_supervised_terms(hypotheses, flow_terms, batch)
        if self.adversarial_weight:
            rotations = torch.cat([hypothesis.rotations for hypothesis in hypotheses])
            betas = torch.cat([hypothesis.betas for hypothesis in hypotheses])
            terms.append(
                (self._run_discriminator(rotations, betas) - 1).square().sum()[None]
                / len(batch["image"])
            )
            self.discriminator_inputs.append(
                (rotations.detach(), betas.detach(), batch["real_pose"], batch["real_betas"])
            )
        return torch.cat(terms)

    def compute_metrics(self, batches: Iterable[Batch]) -> dict[str, float]:
        metrics = MetricAccumulator(
            self.pelvis_index, self.model.is_hand, self.model.head_name == "flow"
        )
        sums = counts = torch.zeros([], device=self.device)
        for batch in batches:
            hypotheses, flow_terms = self.predict(batch)
            metrics.add(hypotheses, batch)
            terms = torch.cat(self._compute_supervised_terms(hypotheses, flow_terms, batch))
            sample_counts = torch.full_like(terms, len(batch["image"]))
            if flow_terms:
                sample_counts[self.term_names.index("nll")] = batch["has_pose"].sum()
            sums, counts = sums + terms * sample_counts, counts + sample_counts
        loss = (sums / counts.clamp(min=1)) @ self.loss_weights[: len(sums)]
        return metrics.compute() | {"val/loss": loss.item()}

    def _compute_supervised_terms(
        self, hypotheses: list[Prediction], flow_terms: list[Tensor], batch: Batch
    ) -> list[Tensor]:
        """Returns all loss terms except the adversarial one."""
        if self.poses_labels:
            batch = batch | {"keypoints_3d": self._fill_in_keypoints_3d(batch)}
        mode, *others = (
            compute_supervised_losses(hypothesis, batch, self.pelvis_index)
            for hypothesis in hypotheses
        )
        terms = [mode]
        if flow_terms:
            terms += [torch.stack(others).mean(0) if others else 0 * mode, torch.stack(flow_terms)]
        if self.mesh_body:
            predicted, _ = self.mesh_body.compute_mesh(hypotheses[0].rotations, hypotheses[0].betas)
            rotations = convert_axis_angle_to_matrix(batch["pose"])
            expected, _ = self.mesh_body.compute_mesh(rotations, batch["betas"])
            errors = (predicted - expected).abs().sum((1, 2))
            terms.append((batch["has_pose"] * batch["has_betas"] * errors).mean()[None])
        if "joint_limits" in self.term_names:
            backward, sideways = compute_hinge_sines(hypotheses[0].rotations)
            terms.append((backward.relu() + sideways.square()).sum(1).mean()[None])
        return terms

    def _fill_in_keypoints_3d(self, batch: Batch) -> Tensor:
        """Poses the body model for the samples with parameters and without 3D keypoints."""
        labeled = batch["keypoints_3d"]
        posed = self.body(convert_axis_angle_to_matrix(batch["pose"]), batch["betas"])
        is_posed = (batch["has_pose"] * batch["has_betas"] > 0) & (labeled[..., 3] == 0).all(1)
        return torch.where(is_posed[:, None, None], pad(posed, (0, 1), value=1.0), labeled)

    def _project_keypoints(self, keypoints: Tensor, camera: Tensor, batch: Batch) -> Tensor:
        """`keypoints` and `camera` hold the batch once for each hypothesis."""
        if not self.has_full_image_camera:
            return project_points(keypoints, camera, *self.projection_parameters)
        repeat_count = len(camera) // len(batch["image"])
        translation = compute_translation(camera, batch["box_conditioning"].repeat(repeat_count, 1))
        intrinsics = batch["intrinsics"].repeat(repeat_count, 1, 1)
        return project_with_intrinsics(keypoints + translation[:, None], intrinsics)

    def predict(self, batch: Batch) -> tuple[list[Prediction], list[Tensor]]:
        """Returns the hypotheses, and for a flow the orthogonality and NLL terms."""
        extra_inputs: Batch = {name: batch[name] for name in RANDOM_INPUTS if name in batch}
        if self.has_full_image_camera:
            extra_inputs["box_conditioning"] = batch["box_conditioning"]
        if self.model.head_name == "flow":
            target_rotations = convert_axis_angle_to_matrix(batch["pose"])
            extra_inputs["targets"] = target_rotations[..., :2].mT.flatten(1)
            extra_inputs["labeled"] = batch["has_pose"]
        poses, betas, camera, *nll = self.forward(batch["image"], extra_inputs)
        hypothesis_count = poses.shape[1]
        betas, camera = betas.repeat(hypothesis_count, 1), camera.repeat(hypothesis_count, 1)
        rotations = convert_6d_to_matrix(poses.transpose(0, 1).flatten(0, 1).unflatten(1, (-1, 6)))
        keypoints = self.body(rotations, betas)
        fields = (
            rotations,
            betas,
            keypoints,
            self._project_keypoints(keypoints, camera, batch),
        )
        hypotheses = zip(*(field.chunk(hypothesis_count) for field in fields), strict=True)
        flow_terms = [compute_orthogonality_loss(poses), *nll] if nll else []
        return [Prediction(*hypothesis) for hypothesis in hypotheses], flow_terms

    def _run_discriminator(self, rotations: Tensor, betas: Tensor) -> Tensor:
        with self.autocast():
            return self.model.discriminator(rotations[:, 1:], betas).to(self.dtype)

    def _compute_discriminator_loss(
        self, rotations: Tensor, betas: Tensor, real_pose: Tensor, real_betas: Tensor
    ) -> Tensor:
        real = convert_axis_angle_to_matrix(real_pose.flatten(0, 1))
        residuals = (
            self._run_discriminator(rotations, betas),
            self._run_discriminator(real, real_betas.flatten(0, 1)) - 1,
        )
        return torch.cat(residuals).square().sum() / len(betas)

    def _update_weights(self, measure_norm: bool) -> dict[str, Tensor]:
        metrics = {}
        if self.adversarial_weight:
            optimizer = self.optimizers[1]
            optimizer.zero_grad()
            loss = torch.stack(
                [self.compute_discriminator_loss(*batch) for batch in self.discriminator_inputs]
            ).mean()
            self.discriminator_inputs.clear()
            self.scaler.scale(self.adversarial_weight * loss).backward()
            self.scaler.step(optimizer)
            metrics["discriminator"] = loss.detach()
        return super()._update_weights(measure_norm) | metrics


def _get_body_model_path(context: TrainingContext) -> Path:
    key = "MANO.MODEL_PATH" if context.config.get("MODEL.MANO_HEAD") else "SMPL.MODEL_PATH"
    if path := context.config.get(key):
        return Path(path)
    if not context.export_directory:
        raise ValueError(f"{key} is unset, so the reference requires --exported")
    return context.export_directory / "body.npz"


def _add_mocap_samples(config: Config, batches: Iterable[Batch]) -> Iterator[Batch]:
    """Adds real poses and shapes to each sample, if there is a discriminator."""
    if not config["LOSS_WEIGHTS.ADVERSARIAL"]:
        return iter(batches)
    with np.load(config["DATASETS.MOCAP"]) as file:
        pose, betas = (torch.tensor(file[name]).float() for name in ("body_pose", "betas"))

    def add_to_batch(batch: Batch) -> Batch:
        rows = torch.randint(len(betas), (len(batch["image"]), config["TRAIN.NUM_TRAIN_SAMPLES"]))
        return batch | {"real_pose": pose[rows].unflatten(2, (-1, 3)), "real_betas": betas[rows]}

    return map(add_to_batch, batches)


def create_trainer(context: TrainingContext, dtype: torch.dtype) -> Trainer:
    return HmrTrainer(context, dtype)


def create_train_batches(context: TrainingContext) -> Iterator[Batch]:
    dataset = context.create_crop_dataset("TRAIN")
    return _add_mocap_samples(
        context.config, create_data_loader(dataset, WeightedSampler(dataset), context.device)
    )


def create_fixed_batch(context: TrainingContext) -> Batch:
    """Uses real labels with random pixels, which take the same time and need no decoding."""
    dataset, rng = context.create_crop_dataset("TRAIN"), np.random.default_rng(0)
    samples = []
    for request in islice(WeightedSampler(dataset), context.config["TRAIN.BATCH_SIZE"]):
        view, labels = dataset.get_view_and_labels(request)
        pixels = rng.integers(0, 256, (dataset.size, dataset.size, 3), dtype=np.uint8)
        samples.append(labels | {"image": dataset.convert_crop(pixels, view)})
    return next(_add_mocap_samples(context.config, [default_collate(samples)]))
