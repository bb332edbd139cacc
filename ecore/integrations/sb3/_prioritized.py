"""What the prioritized algorithms share: their buffer, its options, and beta's schedule."""

from __future__ import annotations

import io
import pathlib
import warnings
from typing import Any

import torch
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from ecore._core.checks import as_float
from ecore.integrations.sb3._buffer import ReplayBuffer, Samples, WeightedSamples
from ecore.replay import LinearSchedule, Prioritized

_SB3_BUFFERS = (buffers.ReplayBuffer, buffers.DictReplayBuffer, buffers.NStepReplayBuffer)


class PrioritizedAlgorithm(OffPolicyAlgorithm):
    """Goes before an SB3 algorithm among the bases, and leaves `train` to the subclass."""

    replay_buffer: ReplayBuffer

    def __init__(
        self,
        policy: Any,
        env: Any,
        *args: Any,
        sampler: Prioritized | None = None,
        final_beta: float | None = 1.0,
        **kwargs: Any,
    ) -> None:
        self.sampler = Prioritized() if sampler is None else sampler
        self.final_beta = final_beta
        super().__init__(policy, env, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if vars(self).get("replay_buffer") is not None and (
            name in ("sampler", "n_steps") or (name == "gamma" and self.replay_buffer.n_steps > 1)
        ):
            raise AttributeError(
                f"{name} cannot be assigned, as the buffer was built for it: pass it to the "
                "constructor or to load, and call load_replay_buffer to keep the steps"
            )
        super().__setattr__(name, value)

    @classmethod
    def load(cls, path: Any, *args: Any, **kwargs: Any) -> Any:
        """As SB3's `load`. The file may also be the plain algorithm's, whose weights go on.

        Its `n_steps` and `gamma` hold too, unless you pass others.
        """
        overridden = {*kwargs, *(kwargs.get("custom_objects") or ())}
        return super().load(path, *args, _overridden=overridden, **kwargs)

    def _adopt_saved_buffer_options(self, overridden: set[str]) -> None:
        """A plain algorithm's file names SB3's buffer, with copies of `n_steps` and `gamma`."""
        if self.replay_buffer_class in _SB3_BUFFERS and "replay_buffer_class" not in overridden:
            self.replay_buffer_class = None
        if "replay_buffer_kwargs" not in overridden:
            saved = self.replay_buffer_kwargs = dict(self.replay_buffer_kwargs)
            n_steps, gamma = saved.pop("n_steps", self.n_steps), saved.pop("gamma", None)
            if "gamma" not in overridden and gamma is not None:
                self.gamma = gamma  # It is the one that the saved model's targets had.
            if "n_steps" not in overridden:
                self.n_steps = n_steps

    def _setup_model(self) -> None:
        # SB3's `load` sets attributes and then calls this, so the options are checked here.
        if "_overridden" in vars(self):
            self._adopt_saved_buffer_options(vars(self).pop("_overridden"))
        self.replay_buffer_class = self.replay_buffer_class or ReplayBuffer
        self._check_options(self.replay_buffer_class)
        given = self.replay_buffer_kwargs
        self.replay_buffer_kwargs = given | {"sampler": self.sampler}
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", r"`n_steps=\d+` is ignored")  # Here it is not.
                super()._setup_model()
        finally:
            self.replay_buffer_kwargs = given  # A saved copy would outlive a change of sampler.

    def _check_options(self, buffer_class: type) -> None:
        if not issubclass(buffer_class, ReplayBuffer):
            raise TypeError(
                "replay_buffer_class must be None, ecore.integrations.sb3.ReplayBuffer or a "
                f"subclass, got {buffer_class!r}"
            )
        if "sampler" in self.replay_buffer_kwargs:
            raise ValueError("sampler must be given to the algorithm, not in replay_buffer_kwargs")
        if not isinstance(self.sampler, Prioritized):
            raise TypeError(f"sampler must be an ecore.Prioritized, got {self.sampler!r}")
        if self.final_beta is not None:
            self.final_beta = as_float(self.final_beta, "final_beta", 0)
            if isinstance(self.sampler.beta, LinearSchedule):
                raise ValueError(
                    "final_beta must be None when the sampler's beta is a schedule, "
                    f"got {self.final_beta}"
                )

    def load_replay_buffer(
        self, path: str | pathlib.Path | io.BufferedIOBase, truncate_last_traj: bool = True
    ) -> None:
        """Loads a saved buffer, which takes this algorithm's `sampler`, `n_steps` and `gamma`.

        Its priorities are kept, or start out equal if it had none. Raises ValueError, and keeps the
        present buffer, if the saved one is SB3's own.
        """
        present = self.replay_buffer
        try:
            super().load_replay_buffer(path, truncate_last_traj)
            if not isinstance(self.replay_buffer, ReplayBuffer):
                raise ValueError(
                    "the saved buffer must be ecore's, to hold priorities, got "
                    f"{type(self.replay_buffer)}: unpickle it, and pass it to "
                    "model.replay_buffer.extend_from"
                )
        except BaseException:
            self.replay_buffer = present
            raise

    def _beta(self) -> float:
        start = self.sampler.beta
        if isinstance(start, LinearSchedule):
            return start(self.num_timesteps)
        if self.final_beta is None:
            return start
        remaining = max(self._current_progress_remaining, 0.0)  # The last rollout may overshoot.
        return self.final_beta + remaining * (start - self.final_beta)

    def _draw(self, batch_size: int) -> WeightedSamples:
        beta = self._beta()
        self.logger.record("train/beta", beta)
        return self.replay_buffer.sample_weighted(batch_size, self._vec_normalize_env, beta=beta)

    def _target(self, samples: Samples, next_value: torch.Tensor) -> torch.Tensor:
        """The (B, 1) TD target, given the (B, 1) value of the windows' last observations."""
        discount = self.gamma if samples.discounts is None else samples.discounts
        return samples.rewards + torch.where(samples.dones.bool(), 0.0, discount * next_value)

    def _record_means(self, steps: list[dict[str, torch.Tensor]]) -> None:
        """Logs each figure's mean over the gradient steps of one `train` call."""
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name in steps[0] if steps else ():
            mean = torch.stack([figures[name] for figures in steps]).mean()
            self.logger.record(f"train/{name}", mean.item())
