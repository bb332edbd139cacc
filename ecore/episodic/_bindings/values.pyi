from typing import Any, final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ecore.episodic._bindings.columns import Column
from ecore.episodic._bindings.tables import Tables

UPDATES: tuple[str, ...]
KERNELS: tuple[str, ...]

def one_for_each(values: object, shape: tuple[int, ...], name: str) -> NDArray[np.float64]: ...

@final
class Values:
    def __new__(
        cls, tables: Tables, *, k: int, update: str | float, kernel: str, delta: float,
        default: float, bandwidth: float = 1.0, internal_step: float = 0.0, num_flags: int = 0,
        payload: object = None, extras: object = None, match_suffices: bool = True,
        payload_follows_max: bool = False,
    ) -> Values: ...  # fmt: skip
    columns: dict[str, Column]
    nbytes: int
    def clear(self) -> None: ...
    def write(
        self, keys: ArrayLike, values: ArrayLike, actions: ArrayLike | None, ids: ArrayLike | None,
        merge: bool, internals: ArrayLike | None = None, payloads: object = None,
        extras: object = None, stored: list[int] | None = None,
    ) -> NDArray[np.int64]: ...  # fmt: skip
    def lookup(
        self, keys: ArrayLike | None, actions: ArrayLike | None, ids: ArrayLike | None, touch: bool
    ) -> NDArray[np.float64]: ...
    def lookup_counts(
        self, keys: ArrayLike | None, actions: ArrayLike | None, ids: ArrayLike | None, touch: bool
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]: ...
    def estimate(
        self, keys: ArrayLike, ids: ArrayLike | None, touch: bool
    ) -> NDArray[np.float64]: ...
    def read(self, keys: ArrayLike, ids: ArrayLike | None, touch: bool) -> tuple[Any, ...]: ...
    def query(
        self,
        keys: ArrayLike,
        actions: ArrayLike | None,
        k: int,
        touch: bool,
        radius: float | None = None,
        among: ArrayLike | None = None,
        with_payloads: bool = True,
    ) -> tuple[Any, ...]: ...
    def remove(self, handles: ArrayLike) -> int: ...
    def gather(self, name: str, handles: ArrayLike) -> Any: ...
    def get(self, handles: ArrayLike, nest: dict[str, Any]) -> dict[str, Any]: ...
    def set_values(self, handles: ArrayLike, values: ArrayLike) -> int: ...
    def scatter(self, name: str, handles: ArrayLike, rows: object, argument: str) -> int: ...
    def set_extras(self, handles: ArrayLike, extras: object) -> int: ...
    def blob_sizes(self, name: str, handles: NDArray[np.int64]) -> NDArray[np.int64]: ...
    def joined_blobs(self, name: str, handles: NDArray[np.int64]) -> NDArray[np.uint8]: ...
    def restore_blobs(
        self, name: str, handles: NDArray[np.int64], sizes: NDArray[np.int64], joined: bytes
    ) -> None: ...
    def descend(
        self, handles: NDArray[np.int64], key_gradients: ArrayLike | None,
        value_gradients: ArrayLike | None, rate: float,
    ) -> int: ...  # fmt: skip
