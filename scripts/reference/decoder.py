"""The transformer-decoder head of HMR 2.0, HaMeR and CameraHMR, under their module names."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from reference.noise_source import NoiseSource

Options = dict[str, Any]


class Attention(nn.Module):
    """Self-attention, or cross-attention to a context of `context_dim` features."""

    def __init__(self, options: Options, context_dim: int | None = None) -> None:
        super().__init__()
        self.head_count = options["HEADS"]
        self.dropout_rate = options["DROPOUT"]
        self.is_cross_attention = context_dim is not None
        dim, inner_dim = options["DIM"], options["HEADS"] * options["DIM_HEAD"]
        if context_dim is None:
            self.to_qkv = nn.Linear(dim, 3 * inner_dim, bias=False)
        else:
            self.to_q = nn.Linear(dim, inner_dim, bias=False)
            self.to_kv = nn.Linear(context_dim, 2 * inner_dim, bias=False)
        self.to_out = nn.Sequential(nn.Linear(inner_dim, dim))

    def forward(self, x: Tensor, context: Tensor, noise_source: NoiseSource) -> Tensor:
        if self.is_cross_attention:
            parts = (self.to_q(x), *self.to_kv(context).chunk(2, dim=-1))
        else:
            parts = self.to_qkv(x).chunk(3, dim=-1)
        q, k, v = (part.unflatten(2, (self.head_count, -1)).transpose(1, 2) for part in parts)
        if self.dropout_rate:
            weights = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1)
            attended = noise_source.dropout(weights, self.dropout_rate) @ v
        else:
            attended = scaled_dot_product_attention(q, k, v)
        return self.to_out(attended.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, options: Options) -> None:
        super().__init__()
        dim, hidden, self.dropout_rate = options["DIM"], options["MLP_DIM"], options["DROPOUT"]
        self.net = nn.Sequential(
            nn.Linear(dim, hidden), nn.GELU(), nn.Identity(), nn.Linear(hidden, dim)
        )

    def forward(self, x: Tensor, _context: Tensor, noise_source: NoiseSource) -> Tensor:
        return self.net[3](noise_source.dropout(self.net[1](self.net[0](x)), self.dropout_rate))


class PreNormResidual(nn.Module):
    def __init__(self, options: Options, fn: nn.Module) -> None:
        super().__init__()
        self.norm, self.fn, self.dropout_rate = nn.LayerNorm(options["DIM"]), fn, options["DROPOUT"]

    def forward(self, x: Tensor, context: Tensor, noise_source: NoiseSource) -> Tensor:
        return x + noise_source.dropout(
            self.fn(self.norm(x), context, noise_source), self.dropout_rate
        )


class Transformer(nn.Module):
    def __init__(self, options: Options, input_dim: int, context_dim: int) -> None:
        super().__init__()
        self.dropout_rate = options["EMB_DROPOUT"]
        self.drops_entire_tokens = options["EMB_DROPOUT_TYPE"] != "normal"
        self.to_token_embedding = nn.Linear(input_dim, options["DIM"])
        self.pos_embedding = nn.Parameter(torch.randn(1, 1, options["DIM"]))
        layers = [
            [
                PreNormResidual(options, fn)
                for fn in (
                    Attention(options),
                    Attention(options, context_dim),
                    FeedForward(options),
                )
            ]
            for _ in range(options["DEPTH"])
        ]
        self.transformer = nn.ModuleDict({"layers": nn.ModuleList(map(nn.ModuleList, layers))})
        self.sublayers = [sublayer for layer in layers for sublayer in layer]

    def forward(self, token: Tensor, context: Tensor, noise_source: NoiseSource) -> Tensor:
        x = self.to_token_embedding(token[:, None])
        if self.drops_entire_tokens and self.dropout_rate:
            x = x * (noise_source.dropout(torch.ones_like(x[..., :1]), self.dropout_rate) > 0)
        else:
            x = noise_source.dropout(x, self.dropout_rate)
        x = x + self.pos_embedding
        for sublayer in self.sublayers:
            x = sublayer(x, context, noise_source)
        return x[:, 0]


def _encode_coordinates(tokens: Tensor) -> Tensor:
    """Returns each token's x and y, from -1 to 1, along two orthogonal directions of features."""
    rows, columns, features = (
        torch.arange(size, dtype=tokens.dtype, device=tokens.device) for size in tokens.shape[1:]
    )
    y, x = ((2 * indices + 1) / len(indices) - 1 for indices in (rows, columns))
    angles = 2 * torch.pi * features / len(features)
    return 2**0.5 * (y[:, None, None] * angles.sin() + x[:, None] * angles.cos())


class Decoder(nn.Module):
    def __init__(
        self, options: Options, context_dim: int, means: dict[str, Tensor], conditioning_len: int
    ) -> None:
        """`means` holds the mean pose, betas and camera, by buffer name."""
        super().__init__()
        self.iteration_count = options["IEF_ITERS"]
        self.coordinate_scale = options["COORDINATE_SCALE"]
        self.reads_estimate = options["TRANSFORMER_INPUT"] != "zero"
        self.mean_names, lengths = list(means), [len(mean) for mean in means.values()]
        sizes = options["TRANSFORMER_DECODER"]
        self.transformer = Transformer(
            sizes, conditioning_len + (sum(lengths) if self.reads_estimate else 1), context_dim
        )
        self.decpose, self.decshape, self.deccam = (nn.Linear(sizes["DIM"], n) for n in lengths)
        if options["INIT_DECODER_XAVIER"]:
            for readout in (self.decpose, self.decshape, self.deccam):
                nn.init.xavier_uniform_(readout.weight, gain=0.01)
        for name, mean in means.items():
            self.register_buffer(name, mean[None])

    def forward(
        self, tokens: Tensor, noise_source: NoiseSource, conditioning: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Maps `[batch, rows, columns, context_dim]` to the 6D pose, the betas and the camera."""
        if self.coordinate_scale:
            tokens = tokens + self.coordinate_scale * _encode_coordinates(tokens)
        tokens = tokens.flatten(1, 2)
        pose, betas, camera = (
            getattr(self, name).expand(len(tokens), -1) for name in self.mean_names
        )
        for _ in range(self.iteration_count):
            token = torch.zeros_like(camera[:, :1])
            if self.reads_estimate:
                token = torch.cat([pose, betas, camera], dim=1)
            if conditioning is not None:
                token = torch.cat([conditioning, token], dim=1)
            x = self.transformer(token, tokens, noise_source)
            pose, betas = pose + self.decpose(x), betas + self.decshape(x)
            camera = camera + self.deccam(x)
        return pose, betas, camera
