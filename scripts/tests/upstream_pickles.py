"""Pickles as SMPL and MANO are distributed: with chumpy's arrays, from Python 2 or 3."""

import pickle
import struct
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

# A pseudo-protocol: protocol 2 with Python 2's strings and its libraries' module names.
PYTHON_2 = 0
OLD_MODULES = {"numpy._core": "numpy.core", "scipy.sparse._csc": "scipy.sparse.csc"}


class Ch:
    """A substitute for chumpy's array, with the same state. `smplx` can read it."""

    __module__ = "chumpy.ch"

    def __init__(self, x: np.ndarray) -> None:
        self.x = x
        self._dirty_vars = {"x"}
        self._itr = None
        self._depends_on_deps = dict[str, int]()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.x, dtype)

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.asarray(self)[index]

    @property
    def shape(self) -> tuple[int, ...]:
        return np.asarray(self).shape


class Select(Ch):
    """chumpy's `a[..., :count]`, which is how MANO holds its shape directions."""

    __module__ = "chumpy.reordering"

    def __init__(self, a: Ch, count: int) -> None:
        indices = np.arange(a.x.size).reshape(a.shape)[..., :count]
        self.a, self.idxs, self.preferred_shape = a, indices.ravel(), indices.shape
        self._dirty_vars = {"a", "idxs"}

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.a.x.ravel()[self.idxs].reshape(self.preferred_shape), dtype)


sys.modules.setdefault("chumpy", ModuleType("chumpy"))
for _class in (Ch, Select):
    _module = sys.modules.setdefault(_class.__module__, ModuleType(_class.__module__))
    setattr(_module, _class.__name__, _class)


class _Python2Pickler(pickle._Pickler):
    """Python 2 has one type for text and bytes."""

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        if not isinstance(value, str | bytes):
            return super().save(value, save_persistent_id)  # type: ignore[misc]
        data = value.encode() if isinstance(value, str) else value
        if len(data) < 256:
            self.write(pickle.SHORT_BINSTRING + bytes([len(data)]) + data)  # type: ignore[attr-defined]
        else:
            self.write(pickle.BINSTRING + struct.pack("<i", len(data)) + data)  # type: ignore[attr-defined]


def write_pickle(value: Any, path: Path, protocol: int) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    if protocol != PYTHON_2:
        path.write_bytes(pickle.dumps(value, protocol))
        return path
    with path.open("wb") as file:
        _Python2Pickler(file, 2).dump(value)
    data = path.read_bytes()
    for new, old in OLD_MODULES.items():
        data = data.replace(b"c" + new.encode(), b"c" + old.encode())
    path.write_bytes(data)
    return path
