"""ProHMR's conditional flow, under its module names. ActNorm has no data-dependent init."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, relu, softplus

from reference.config import Config
from reference.masked_batch_norm import MaskedBatchNorm
from reference.noise_source import NoiseSource

DROPOUT = 0.5
MIN_DIAGONAL = 1e-3


class ActNorm(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(size))
        self.shift = nn.Parameter(torch.zeros(size))
        self.initialized = nn.Buffer(torch.tensor(True))

    def forward(self, x: Tensor, inverse: bool) -> Tensor:
        scale = self.log_scale.exp()
        return (x - self.shift) / scale if inverse else scale * x + self.shift


class LuLinear(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.lower_indices = nn.Buffer(torch.tril_indices(size, size, -1), persistent=False)
        self.upper_indices = nn.Buffer(torch.triu_indices(size, size, 1), persistent=False)
        self.lower_entries = nn.Parameter(torch.zeros(self.lower_indices.shape[1]))
        self.upper_entries = nn.Parameter(torch.zeros(self.upper_indices.shape[1]))
        unit_diagonal = math.log(math.expm1(1 - MIN_DIAGONAL))
        self.unconstrained_upper_diag = nn.Parameter(torch.full([size], unit_diagonal))
        self.bias = nn.Parameter(torch.zeros(size))

    def compute_diagonal(self) -> Tensor:
        return softplus(self.unconstrained_upper_diag) + MIN_DIAGONAL

    def forward(self, x: Tensor, inverse: bool) -> Tensor:
        identity, diagonal = torch.ones_like(self.bias).diag(), self.compute_diagonal().diag()
        lower = identity.index_put(self.lower_indices.unbind(), self.lower_entries)
        upper = diagonal.index_put(self.upper_indices.unbind(), self.upper_entries)
        if not inverse:
            return linear(linear(x, upper), lower, self.bias)
        solve = torch.linalg.solve_triangular
        return solve(upper, solve(lower, (x - self.bias).T, upper=False), upper=True).T


class ResidualBlock(nn.Module):
    def __init__(self, hidden_dim: int) -> None:
        super().__init__()
        self.batch_norm_layers = nn.ModuleList(MaskedBatchNorm(hidden_dim) for _ in range(2))
        self.linear_layers = nn.ModuleList(nn.Linear(hidden_dim, hidden_dim) for _ in range(2))
        for tensor in self.linear_layers[1].parameters():
            nn.init.uniform_(tensor, -1e-3, 1e-3)

    def forward(self, x: Tensor, dropout_mask: Tensor, row_mask: Tensor | None) -> Tensor:
        branch = self.linear_layers[0](relu(self.batch_norm_layers[0](x, row_mask)))
        return x + self.linear_layers[1](
            relu(self.batch_norm_layers[1](branch, row_mask)) * dropout_mask
        )


class ResidualNet(nn.Module):
    def __init__(self, input_dim: int, hidden_dim: int, depth: int, output_dim: int) -> None:
        super().__init__()
        self.initial_layer = nn.Linear(input_dim, hidden_dim)
        self.blocks = nn.ModuleList(ResidualBlock(hidden_dim) for _ in range(depth))
        self.final_layer = nn.Linear(hidden_dim, output_dim)
        for tensor in self.final_layer.parameters():
            nn.init.uniform_(tensor, -0.01 / hidden_dim**0.5, 0.01 / hidden_dim**0.5)

    def forward(self, x: Tensor, dropout_mask: Tensor, row_mask: Tensor | None) -> Tensor:
        x = self.initial_layer(x)
        for index, block in enumerate(self.blocks):
            x = block(x, dropout_mask[:, index], row_mask)
        return self.final_layer(x)


class Coupling(nn.Module):
    def __init__(self, size: int, parity: int, net: ResidualNet) -> None:
        super().__init__()
        self.identity_features = nn.Buffer(torch.arange(parity, size, 2))
        self.transform_features = nn.Buffer(torch.arange(1 - parity, size, 2))
        self.transform_net = net

    def forward(
        self,
        x: Tensor,
        context: Tensor,
        dropout_mask: Tensor,
        inverse: bool,
        row_mask: Tensor | None = None,
    ) -> Tensor:
        inputs = torch.cat([x[:, self.identity_features], context], dim=1)
        shift = self.transform_net(inputs, dropout_mask, row_mask)
        return x.index_add(1, self.transform_features, -shift if inverse else shift)


class FcHead(nn.Module):
    def __init__(self, context_dim: int, hidden_dim: int, betas: Tensor, camera: Tensor) -> None:
        super().__init__()
        last = nn.Linear(hidden_dim, len(betas) + len(camera))
        nn.init.xavier_uniform_(last.weight, gain=0.02)
        self.layers = nn.Sequential(nn.Linear(context_dim, hidden_dim), nn.ReLU(), last)
        self.init_betas, self.init_cam = nn.Buffer(betas[None, None]), nn.Buffer(camera[None, None])

    def forward(self, context: Tensor) -> tuple[Tensor, Tensor]:
        offsets = self.layers(context)
        return offsets[:, :-3] + self.init_betas[0], offsets[:, -3:] + self.init_cam[0]


class Flow(nn.Module):
    def __init__(self, config: Config, context_dim: int, means: list[Tensor]) -> None:
        super().__init__()
        options, self.size = config["MODEL.FLOW"], len(means[0])
        depth = options["LAYER_DEPTH"]
        hidden_dim = options["LAYER_HIDDEN_FEATURES"]
        half = self.size // 2
        self.dropout_mask_shape = (options["NUM_LAYERS"], depth, hidden_dim)
        self.train_sample_count = config["TRAIN.NUM_TRAIN_SAMPLES"]
        self.test_sample_count = config["TRAIN.NUM_TEST_SAMPLES"]
        self.target_noise_scale = config["TRAIN.SMPL_PARAM_NOISE_RATIO"]
        self.flow_steps = [
            (
                ActNorm(self.size),
                LuLinear(self.size),
                Coupling(
                    self.size, layer % 2, ResidualNet(half + context_dim, hidden_dim, depth, half)
                ),
            )
            for layer in range(options["NUM_LAYERS"])
        ]
        self.flow_steps[0][0].shift.data = -means[0]
        transforms = nn.ModuleList(step for layer in self.flow_steps for step in layer)
        self.flow = nn.ModuleDict({"_transform": nn.ModuleDict({"_transforms": transforms})})
        self.fc_head = FcHead(context_dim, config["MODEL.FC_HEAD.NUM_FEATURES"], *means[1:])

    def generate_poses(self, latents: Tensor, context: Tensor, dropout_mask: Tensor) -> Tensor:
        """Maps latents to poses, both `[batch, n, size]`. `dropout_mask` is already scaled."""
        x, dropout_mask = latents.flatten(0, 1), dropout_mask.flatten(0, 1)
        context = context.repeat_interleave(latents.shape[1], dim=0)
        for layer, (norm, lu_linear, coupling) in reversed(list(enumerate(self.flow_steps))):
            x = norm(lu_linear(coupling(x, context, dropout_mask[:, layer], True), True), True)
        return x.reshape(latents.shape)

    def predict_mode(self, context: Tensor) -> tuple[Tensor, ...]:
        """Returns the mode `[batch, 1, size]`, the betas and the camera."""
        latents = context.new_zeros(len(context), 1, self.size)
        dropout_mask = context.new_ones(len(context), 1, *self.dropout_mask_shape)
        return self.generate_poses(latents, context, dropout_mask), *self.fc_head(context)

    def log_prob(
        self, x: Tensor, context: Tensor, dropout_mask: Tensor, row_mask: Tensor | None = None
    ) -> Tensor:
        """Batch statistics come from the rows where `row_mask` is true, or from all rows."""
        log_prob = x.new_full([], -0.5 * self.size * math.log(math.tau))
        for layer, (norm, lu_linear, coupling) in enumerate(self.flow_steps):
            x = coupling(
                lu_linear(norm(x, False), False), context, dropout_mask[:, layer], False, row_mask
            )
            log_prob = log_prob + norm.log_scale.sum() + lu_linear.compute_diagonal().log().sum()
        return log_prob - 0.5 * x.square().sum(1)

    def forward(
        self,
        context: Tensor,
        targets: Tensor,
        labeled: Tensor,
        noise_source: NoiseSource,
        latents: Tensor | None,
    ) -> tuple[Tensor, ...]:
        """Poses `[batch, hypotheses, size]`, betas, camera, and the labeled targets' mean NLL."""
        batch_size = len(context)
        sample_count = (self.train_sample_count if self.training else self.test_sample_count) - 1
        zeros = context.new_zeros(batch_size, sample_count + 1, self.size)
        if latents is None:
            latents = noise_source.sample_normal(zeros[:, 1:])
        if self.training:
            targets = targets + self.target_noise_scale * noise_source.sample_normal(targets)
        dropout_mask = noise_source.dropout(
            context.new_ones(batch_size, sample_count + 2, *self.dropout_mask_shape), DROPOUT
        )

        poses = []
        if sample_count:
            poses.append(self.generate_poses(latents, context, dropout_mask[:, :sample_count]))
        mode_mask = dropout_mask[:, sample_count : sample_count + 1]
        poses.insert(0, self.generate_poses(zeros[:, :1], context, mode_mask))
        nll = self._compute_nll(targets, context, dropout_mask[:, -1], labeled != 0)
        return torch.cat(poses, dim=1), *self.fc_head(context), nll

    def _compute_nll(
        self, targets: Tensor, context: Tensor, dropout_mask: Tensor, row_mask: Tensor
    ) -> Tensor:
        """The mean over the rows where `row_mask` is true, or 0 if there are none."""
        if torch.compiler.is_compiling():
            # Selecting rows would synchronize with the host and make shapes depend on the data.
            log_probs = self.log_prob(targets, context, dropout_mask, row_mask)
            return -log_probs.where(row_mask, 0).sum() / row_mask.sum().clamp(min=1)
        rows = row_mask.nonzero()[:, 0]
        if not len(rows):
            return context.new_zeros([])
        return -self.log_prob(targets[rows], context[rows], dropout_mask[rows]).mean()
