"""A backbone and one of the HMR heads, under the tensor names of Baton's checkpoints."""

import torch
from torch import Tensor, nn
from torchvision.models import ResNet

from reference.body import BETA_COUNT, JOINT_COUNT, read_joint_count
from reference.camera import (
    BOX_CONDITIONING_LEN,
    has_full_image_camera,
    rotate_root_to_image_camera,
)
from reference.config import Config
from reference.decoder import Decoder
from reference.discriminator import Discriminator
from reference.flow import Flow
from reference.network import Network
from reference.noise_source import NoiseSource
from reference.vit import Vit

HAND_JOINT_COUNT = 16


def create_mean_parameters(
    is_hand: bool, joint_count: int = JOINT_COUNT, beta_count: int = BETA_COUNT
) -> list[Tensor]:
    """Returns the 6D pose, the betas and the camera of the rest pose."""
    # The camera's y points down, so an upright body is rotated by pi about x.
    pose = [1.0, 0, 0, 0, -1, 0] + [1.0, 0, 0, 0, 1, 0] * (joint_count - 1)
    camera = [4.0 if is_hand else 0.9, 0, 0]
    return [torch.tensor(pose), torch.zeros(beta_count), torch.tensor(camera)]


class Regressor(nn.Module):
    def __init__(
        self,
        feature_count: int,
        means: list[Tensor],
        hidden_dim: int,
        iteration_count: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.iteration_count = iteration_count
        self.fc1 = nn.Linear(feature_count + sum(map(len, means)), hidden_dim)
        self.fc2 = nn.Linear(hidden_dim, hidden_dim)
        self.dropout = nn.Dropout(dropout)
        self.decpose = nn.Linear(hidden_dim, len(means[0]))
        self.decshape = nn.Linear(hidden_dim, len(means[1]))
        self.deccam = nn.Linear(hidden_dim, 3)
        for readout in (self.decpose, self.decshape, self.deccam):
            nn.init.xavier_uniform_(readout.weight, gain=0.01)
        buffers = (nn.Buffer(mean[None]) for mean in means)
        self.init_pose, self.init_shape, self.init_cam = buffers

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the 6D pose, the betas and the camera, each `[batch, len]`."""
        pose = self.init_pose.expand(len(features), -1)
        betas = self.init_shape.expand(len(features), -1)
        camera = self.init_cam.expand(len(features), -1)
        for _ in range(self.iteration_count):
            hidden = self.dropout(self.fc1(torch.cat([features, pose, betas, camera], dim=1)))
            hidden = self.dropout(self.fc2(hidden))
            pose = pose + self.decpose(hidden)
            betas = betas + self.decshape(hidden)
            camera = camera + self.deccam(hidden)
        return pose, betas, camera


class Hmr(Network):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.is_hand = bool(config.get("MODEL.MANO_HEAD"))
        self.beta_count = config.get("SMPL.NUM_BETAS") or BETA_COUNT
        joint_count = (
            HAND_JOINT_COUNT if self.is_hand else read_joint_count(config.get("SMPL.MODEL_PATH"))
        )
        mean_parameters = create_mean_parameters(self.is_hand, joint_count, self.beta_count)
        conditioning_len = BOX_CONDITIONING_LEN * has_full_image_camera(config)
        input_count = self.feature_count + conditioning_len
        if options := config.get("MODEL.MANO_HEAD") or config.get("MODEL.SMPL_HEAD"):
            self.head_name = "mano_head" if self.is_hand else "smpl_head"
            names = (
                "init_hand_pose" if self.is_hand else "init_body_pose",
                "init_betas",
                "init_cam",
            )
            means_by_name = dict(zip(names, mean_parameters, strict=True))
            self.add_module(
                self.head_name,
                Decoder(options, self.feature_count, means_by_name, conditioning_len),
            )
        elif config.get("MODEL.FLOW"):
            self.head_name, self.flow = "flow", Flow(config, input_count, mean_parameters)
            self.initialized = nn.Buffer(torch.tensor(True))
        else:
            sizes = (
                config[f"MODEL.HEAD.{key}"] for key in ("HIDDEN_FEATURES", "ITERATIONS", "DROPOUT")
            )
            self.head_name, self.head = "head", Regressor(input_count, mean_parameters, *sizes)
        if config["LOSS_WEIGHTS.ADVERSARIAL"]:
            self.discriminator = Discriminator(joint_count - 1, self.beta_count)
        self.load_weights(config)

    def forward(
        self, images: Tensor, extra_inputs: dict[str, Tensor] | None = None
    ) -> tuple[Tensor, ...]:
        """6D poses `[batch, hypotheses, 6 * joints]`, betas, camera, and the flow's NLL.

        `extra_inputs` may hold the random numbers: `uniform` and a ViT's `drop_path_mask` for
        training, `latents` for evaluation. Without `targets` and the `labeled` mask, the flow
        returns only its mode. The full-image camera needs `box_conditioning`.
        """
        extra_inputs = extra_inputs or {}
        noise_source = NoiseSource(self.training, extra_inputs.get("uniform"))
        is_decoder = self.head_name.endswith("_head")
        features = self._encode_images(images, is_decoder, extra_inputs.get("drop_path_mask"))
        if images.is_cpu:
            # In one graph, PyTorch 2.11's CPU compiler uses a buffer before allocating it.
            torch._dynamo.graph_break()
        conditioning = extra_inputs.get("box_conditioning")
        if conditioning is not None and not is_decoder:
            features = torch.cat([features, conditioning], dim=1)
        if self.head_name == "flow":
            with torch.autocast(images.device.type, enabled=False):
                if "targets" not in extra_inputs:
                    return self.flow.predict_mode(features.float())
                targets, labeled = extra_inputs["targets"], extra_inputs["labeled"]
                context = features.to(targets.dtype)
                return self.flow(
                    context, targets, labeled, noise_source, extra_inputs.get("latents")
                )
        head = getattr(self, self.head_name)
        pose, betas, camera = (
            head(features, noise_source, conditioning) if is_decoder else head(features)
        )
        if conditioning is not None and not is_decoder:
            pose = rotate_root_to_image_camera(pose, conditioning)
        return pose[:, None], betas, camera

    def _encode_images(self, images: Tensor, as_tokens: bool, mask: Tensor | None) -> Tensor:
        """`[batch, rows, columns, features]` if `as_tokens`, otherwise `[batch, features]`."""
        backbone = self.backbone
        if isinstance(backbone, Vit):
            if not as_tokens:
                return backbone(images, mask)
            return backbone.forward_tokens(images, mask).unflatten(1, (backbone.row_count, -1))
        assert isinstance(backbone, ResNet)
        if not as_tokens:
            return backbone(images)
        x = backbone.maxpool(backbone.relu(backbone.bn1(backbone.conv1(images))))
        return backbone.layer4(backbone.layer3(backbone.layer2(backbone.layer1(x)))).movedim(1, 3)
