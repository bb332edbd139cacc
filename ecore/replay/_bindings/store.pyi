from typing import Any, final

from ecore.replay._admission import EpisodeAdmission
from ecore.replay._bindings.engine import Engine
from ecore.replay._bindings.rows import StepRows
from ecore.replay._config import Config
from ecore.replay._layout import Layout

@final
class StepStore:
    engine: Engine
    admission: EpisodeAdmission | None
    row_work: int
    next_forecast: int
    def __new__(
        cls, engine: Engine, config: Config, layout: Layout, admission: EpisodeAdmission | None,
    ) -> StepStore: ...  # fmt: skip
    def store(self, rows: StepRows) -> Any: ...
    def check_forecast(self) -> None: ...
    def check(self, rows: StepRows) -> None: ...
    def skip(self, rows: StepRows) -> None: ...
    def replace(self, rows: StepRows) -> Any: ...
    def overwrite(self, rows: StepRows) -> int: ...
    def update_priorities(
        self, channel: int, handles: Any, priorities: Any, bonus: float
    ) -> int: ...
    def end_episodes(self, rows: StepRows, bootstrap: Any, discard: bool) -> None: ...
