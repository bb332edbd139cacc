"""The buffer of DQN programs that hold single frames and let the buffer stack them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore import replay
from ecore._core.checks import as_flag, as_float, as_int
from ecore._core.convert import as_array, as_shaped, require_finite
from ecore._core.global_streams import fill_from_python
from ecore._core.options import fixed_options
from ecore._core.streams import Seed
from ecore._persistent.state import Source, State
from ecore.compat._replay_adapter import TRANSITION, ReplayAdapter, like_first

_FLOAT32 = np.dtype(np.float32)
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_NO_FRAME = "the buffer is empty: store a frame first"


@fixed_options(stored=["size", "frame_history_len", "alpha", "lander"])
class FrameHistoryBuffer(ReplayAdapter, kind="compat.FrameHistoryBuffer"):
    """A ring of `size` steps whose observations are the last `frame_history_len` frames.

    Frames are (H, W, C) uint8. One-dimensional ones are not stacked. A step can be sampled once the
    next frame is stored, or at once if it is `done`.

    Args:
        size: The most steps.
        frame_history_len: The frames in one observation.
        alpha: The priorities' exponent. With None, steps are drawn uniformly without replacement.
        lander: Frames are float32 instead.
        seed: Gives the buffer a random stream of its own. By default it follows Python's `random`.
    """

    _fill_words = staticmethod(fill_from_python)

    def __init__(
        self,
        size: int,
        frame_history_len: int,
        alpha: float | None = None,
        lander: bool = False,
        *,
        seed: Seed = None,
    ) -> None:
        self.size = as_int(size, "size", 1)
        self.frame_history_len = as_int(frame_history_len, "frame_history_len", 1, 2**16)
        self.alpha = None if alpha is None else as_float(alpha, "alpha", 0)
        self.lander = as_flag(lander, "lander")
        names = ("size", "frame_history_len", "alpha", "lander")
        super().__init__(self.size, seed, {name: getattr(self, name) for name in names})
        self._dtype = _FLOAT32 if self.lander else np.dtype(np.uint8)
        self._num_frames = 0
        self._recent: NDArray[Any] | None = None
        self._ended = False
        # The newest frame's action and reward, until the next frame completes their step.
        self._effect: tuple[NDArray[Any], float] | None = None

    @property
    def next_idx(self) -> int:
        """The index that the next frame will get."""
        return self._num_frames % self.size

    @property
    def num_in_buffer(self) -> int:
        """The number of frames stored, up to `size`. `len` counts the steps that can be sampled."""
        return min(self._num_frames, self.size)

    _max_priority = property(ReplayAdapter._largest_priority)  # Training loops log this name.

    def store_frame(self, frame: Any) -> int:
        """Stores the newest frame, and returns its index for `store_effect`.

        A frame that never gets an effect joins the history, but makes no step of its own.
        """
        with self._lock:
            last, count = self._recent, self._num_frames
            if last is not None and last.ndim == 1:
                recent = as_shaped(frame, self._dtype, last.shape, "frame").copy()
            else:
                recent = self._stacked(frame)
            if self._effect is not None and self._buffer is not None:
                action, reward = self._effect
                self._buffer.add(last, action, reward, recent, False)
            self._recent, self._effect, self._ended = recent, None, False
            self._num_frames = count + 1
            return count % self._capacity

    def encode_recent_observation(self) -> NDArray[Any]:
        """The last frames, joined on the channel axis: oldest first, zeros before the episode."""
        if (recent := self._recent) is None:
            raise ValueError(_NO_FRAME)
        return recent.copy()

    def store_effect(self, idx: int, action: Any, reward: Any, done: Any) -> None:
        """Completes the newest frame's step. If `done`, its next observation is all zeros."""
        with self._lock:
            if (recent := self._recent) is None:
                raise ValueError(_NO_FRAME)
            newest = (self._num_frames - 1) % self._capacity
            if (idx if type(idx) is int else as_int(idx, "idx")) != newest:
                raise IndexError(f"idx must be the newest frame's, {newest}, got {idx}")
            if self._ended:
                raise ValueError(f"frame {idx} already ended its episode: store a frame first")
            if type(reward) is not float or not abs(reward) <= _FLOAT32_MAX:
                reward = float(require_finite(as_shaped(reward, _FLOAT32, (), "reward"), "reward"))
            if type(done) is not bool:
                done = bool(as_shaped(done, np.dtype(np.bool_), (), "done"))
            if (buffer := self._buffer) is None:
                buffer = self._build(recent, like_first(action, "action"))
            field = buffer._config.action
            effect = as_shaped(action, field.dtype, field.shape, "action").copy(), reward
            if done:
                buffer.add(recent, *effect, np.zeros_like(recent), True)
            # A new buffer is kept only now, so that a refused step fixes no shape.
            self._buffer, self._effect, self._ended = buffer, None if done else effect, done

    def can_sample(self, batch_size: int) -> bool:
        """Whether at least `batch_size` steps are complete."""
        return len(self) >= (as_int(batch_size, "batch_size") or 1)

    def sample(self, batch_size: int, beta: float | None = None) -> tuple[Any, ...]:
        """Returns (obs, actions, rewards, next_obs, dones), and with `alpha` (weights, idxes) too.

        Rewards and dones are float32.
        """
        with self._lock:
            fields = (*TRANSITION, "weight", "handle")
            batch = self._draw_batch(batch_size, beta=beta, fields=fields)
            batch["terminated"] = batch["terminated"].astype(np.float32)
            steps = tuple(batch[key] for key in TRANSITION)
            if self.alpha is None:
                return steps
            return *steps, batch["weight"], self._filled()._engine.positions_of(batch["handle"])

    def update_priorities(self, idxes: Any, priorities: Any) -> None:
        """Sets the priorities of sampled steps. Raises ValueError without `alpha`."""
        if self.alpha is None:
            raise ValueError("this buffer has no priorities: construct it with alpha")
        self._update_priorities(idxes, priorities)

    def _stack_size(self, array: NDArray[Any]) -> int:
        return self.frame_history_len if array.ndim == 3 else 1

    def _stacked(self, frame: Any) -> NDArray[Any]:
        """The observation that ends with this frame."""
        if self._recent is None:
            frame = as_array(frame, self._dtype, "frame")
            if frame.ndim not in (1, 3) or frame.size == 0:
                raise ValueError(f"frame must have shape (H, W, C) or (N,), got {frame.shape}")
        else:
            *image, channels = self._recent.shape
            shape = (*image, channels // self._stack_size(self._recent))
            frame = as_shaped(frame, self._dtype, shape, "frame")
        width = frame.shape[-1]
        stacked = np.zeros((*frame.shape[:-1], width * self._stack_size(frame)), self._dtype)
        if self._recent is not None and not self._ended:
            # One flat shift moves every pixel's channels; what spills over is overwritten below.
            stacked.reshape(-1)[:-width] = self._recent.reshape(-1)[width:]
        stacked[..., -width:] = frame
        return stacked

    def _build(self, obs: NDArray[Any], action: NDArray[Any]) -> replay.ReplayBuffer:
        field: replay.Field | replay.Frames = replay.Field(obs.shape, obs.dtype)
        if obs.ndim == 3:
            stack = self.frame_history_len
            field = replay.Frames(obs.shape, obs.dtype, stack=stack, axis=-1, compress=True)
        sampler: replay.Uniform | replay.Prioritized = replay.Uniform(draw="distinct")
        if self.alpha is not None:
            sampler = replay.Prioritized(alpha=self.alpha, epsilon=0.0)
        action_field = replay.Field(action.shape, action.dtype)
        return self._new_buffer(obs=field, action=action_field, sampler=sampler)

    def _state(self) -> State:
        state = super()._state()
        state.config.update(num_frames=self._num_frames, ended=self._ended)
        if self._recent is not None:
            state.config["recent_shape"] = list(self._recent.shape)
            state.arrays["history.recent"] = self._recent
        if self._effect is not None:
            action, reward = self._effect
            state.arrays |= {"history.action": action, "history.reward": np.array(reward, _FLOAT32)}
        return state

    @classmethod
    def _restore(cls, source: Source) -> Any:
        adapter = super()._restore(source)
        adapter._num_frames = as_int(source.config["num_frames"], "num_frames")
        adapter._ended = as_flag(source.config["ended"], "ended")
        if adapter._num_frames:
            recent = source.read("history.recent", adapter._dtype, source.config["recent_shape"])
            source.require(
                recent.ndim in (1, 3)
                and recent.size
                and recent.shape[-1] % adapter._stack_size(recent) == 0
                and (adapter._buffer is None or adapter._buffer.obs_spec.shape == recent.shape),
                f"the recent frames have the shape {recent.shape}",
            )
            adapter._recent = recent
        if "history.action" in source:
            source.require(adapter._num_frames, "there is an effect without a frame")
            field = adapter._filled().action_spec
            reward = require_finite(source.read("history.reward", _FLOAT32, ()), "reward")
            adapter._effect = source.read("history.action", field.dtype, field.shape), float(reward)
        return adapter
