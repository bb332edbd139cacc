from typing import Any, final

from ecore.replay._bindings.engine import Engine
from ecore.replay._config import Config
from ecore.replay._hindsight import Relabeler
from ecore.replay._layout import Layout

@final
class Reader:
    def __new__(
        cls,
        engine: Engine,
        config: Config,
        layout: Layout,
        relabeler: Relabeler | None,
    ) -> Reader: ...
    def sample(
        self, batch_size: int, beta: Any, n_step: int | None, gamma: float | None,
        channel: str | None, step: int | None, pinned_only: bool, pinned_fraction: float | None,
        newest: int | None, fields: Any, out: Any,
    ) -> dict[str, Any]: ...  # fmt: skip
    def sample_sequences(
        self, batch_size: int, length: int, burn_in: int, cross_episodes: bool, full: bool,
        pad: str, beta: Any,
        channel: str | None, step: int | None, pinned_only: bool, pinned_fraction: float | None,
        newest: int | None, fields: Any, out: Any,
    ) -> dict[str, Any]: ...  # fmt: skip
    def get(
        self, handles: Any, n_step: Any, gamma: float | None, length: int | None,
        burn_in: int, cross_episodes: bool, pad: str, channel: str | None, fields: Any, out: Any,
    ) -> dict[str, Any]: ...  # fmt: skip
