"""The resolved config, as `baton config --json` prints it. The reference has no defaults."""

import json
import math
from pathlib import Path
from typing import Any


class Config:
    def __init__(self, tree: dict[str, Any]) -> None:
        self.tree = tree

    @classmethod
    def read(cls, path: Path) -> "Config":
        return cls(json.loads(path.read_text()))

    def __getitem__(self, key: str) -> Any:
        """Returns the value at a dotted key."""
        node = self.tree
        for part in key.split("."):
            if part not in node:
                raise KeyError(f"the config has no key {key}")
            node = node[part]
        return node

    def get(self, key: str) -> Any:
        """Returns the value at a dotted key, or None if it is unset."""
        try:
            return self[key]
        except KeyError:
            return None

    @property
    def global_batch_size(self) -> int:
        return self["TRAIN.BATCH_SIZE"] * self["TRAIN.ACCUMULATE"] * self["GENERAL.NUM_GPUS"]

    @property
    def max_gradient_norm(self) -> float:
        """The gradient clipping threshold, from GRAD_CLIP_VAL or else CLIP_GRAD_VALUE."""
        limit = self["TRAIN.CLIP_GRAD_VALUE"] if self["TRAIN.CLIP_GRAD"] else math.inf
        return self["TRAIN.GRAD_CLIP_VAL"] or limit
