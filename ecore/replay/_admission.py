"""Decides whether a finished episode is stored, and with what score."""

from __future__ import annotations

import numpy as np

from ecore._core.checks import as_float
from ecore._core.convert import as_shaped
from ecore.replay._config import Config
from ecore.replay._layout import Layout
from ecore.replay._policies import Episode


class EpisodeAdmission:
    def __init__(self, config: Config, layout: Layout) -> None:
        self._admit = "all" if config.admission is None else config.admission.admit
        self._score = None if config.episode_sampler is None else config.episode_sampler.score
        # The built-in rules read rewards alone, which spares copying an episode's frames.
        reads_all = callable(self._admit) or self._score is not None
        self.admits_all = self._admit == "all" and self._score is None
        self.num_outputs = layout.num_outputs
        self.plan = layout.plan(layout.episode_keys if reads_all else ["reward"])

    def __call__(self, episode: Episode, pinned: bool) -> tuple[bool, float]:
        if not pinned and not self._admits(episode):
            return False, 0.0
        if self._score is None:
            return True, 0.0
        return True, as_float(self._score(episode), "the result of score", 0)

    def _admits(self, episode: Episode) -> bool:
        if callable(self._admit):
            return bool(as_shaped(self._admit(episode), np.dtype(bool), (), "the result of admit"))
        return self._admit == "all" or bool((episode["reward"] > 0).any())
