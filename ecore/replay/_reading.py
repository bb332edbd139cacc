"""`sample`, `sample_sequences` and `get`: the calls of a ReplayBuffer that return batches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from numpy.typing import ArrayLike

from ecore._core.streams import RandomStream
from ecore.replay._bindings.reader import Reader
from ecore.replay._policies import LinearSchedule

if TYPE_CHECKING:
    from ecore.replay._writers.receiving import Receiver

Batch = dict[str, Any]


class ReadsSteps:
    """Draws or looks up steps, and reads their windows or sequences."""

    _reader: Reader
    _stream: RandomStream
    _receiver: Receiver | None = None  # It is made with the first writer.

    def sample(
        self,
        batch_size: int,
        *,
        beta: float | LinearSchedule | None = None,
        n_step: int | None = None,
        gamma: float | None = None,
        channel: str | None = None,
        step: int | None = None,
        pinned_only: bool = False,
        pinned_fraction: float | None = None,
        newest: int | None = None,
        fields: Iterable[str] | None = None,
        out: Mapping[str, Any] | None = None,
    ) -> Batch:
        """Draws n-step windows, as a dict of `batch_keys` with a leading axis of `batch_size`.

        The target is always `reward + discount * Q(next_obs)`: `reward` is the discounted sum over
        the window's `steps`, and `discount` is gamma**steps, or 0 after termination. Those and
        `weight` are float32, `steps` is int32 and `handle` is int64. `n_step` and `gamma` override
        the buffer's for this call.

        `beta` defaults to the sampler's (0.4). A schedule is read at `step`, or else at the number
        of batches drawn from the channel. `newest` draws among the newest so many steps only,
        pinned ones included. `pinned_only` draws only pinned steps. With `pinned_fraction`, the
        first round(batch_size × fraction) rows are pinned, and the others are not.

        `fields` picks keys, or parts of them such as "obs.front" or a tuple's "obs.1". It may also
        name "priority" (float64), "env_id" (int32, and in sequences one for each position),
        "step_rewards" (the window's raw rewards, (B, n_step), and zero after `steps`) and
        "one_step" (a dict of the same rows' reward, next_obs, terminated, truncated and discount at
        n = 1). `out` holds C-contiguous arrays or CPU tensors to fill, nested like the batch. Keys
        that it lacks get fresh arrays.

        Raises ValueError if there is nothing to draw.
        """
        if self._receiver is not None:
            self._receiver.raise_unread_losses()
        if self._stream.unmixed:
            self._stream.before_draw()
        return self._reader.sample(
            batch_size, beta, n_step, gamma, channel, step, pinned_only, pinned_fraction, newest,
            fields, out,
        )  # fmt: skip

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        burn_in: int = 0,
        cross_episodes: bool = False,
        full: bool = False,
        pad: Literal["zero", "edge"] = "zero",
        beta: float | LinearSchedule | None = None,
        channel: str | None = None,
        step: int | None = None,
        pinned_only: bool = False,
        pinned_fraction: float | None = None,
        newest: int | None = None,
        fields: Iterable[str] | None = None,
        out: Mapping[str, Any] | None = None,
    ) -> Batch:
        """Draws steps as `sample` does, each with `burn_in` steps before it and length - 1 after.

        Arrays are (B, burn_in + length, ...), but for `weight` and `handle`, which are (B,).
        Rewards are per step. Beyond the episode, or the stored steps, `valid` is False, all fields
        are zero and `step_handle` is -1. With `cross_episodes` a sequence runs on through its
        stream's episodes, and `first` marks their opening steps.

        `full` draws only sequences that need no padding, and raises ValueError if there is none.
        `pad="edge"` pads with the nearest valid step's data, though `valid` and `step_handle` still
        mark the padding. `fields` may also name "all_obs", which has one position more: each `obs`,
        and then the last valid step's `next_obs`. With `cross_episodes`, an ended episode's final
        observation gives way there to the next one's first.
        """
        if self._receiver is not None:
            self._receiver.raise_unread_losses()
        self._stream.before_draw()
        return self._reader.sample_sequences(
            batch_size, length, burn_in, cross_episodes, full, pad, beta, channel, step,
            pinned_only, pinned_fraction, newest, fields, out,
        )  # fmt: skip

    def get(
        self,
        handles: ArrayLike,
        *,
        n_step: ArrayLike | None = None,
        gamma: float | None = None,
        length: int | None = None,
        burn_in: int = 0,
        cross_episodes: bool = False,
        pad: Literal["zero", "edge"] = "zero",
        channel: str | None = None,
        fields: Iterable[str] | None = None,
        out: Mapping[str, Any] | None = None,
    ) -> Batch:
        """The windows that start at these steps, or with `length` their sequences.

        The arrays' leading axes are those of `handles`. `n_step` may give one length for each
        handle. Weights are ones and no goal is relabelled. Raises IndexError for a stale handle.
        """
        if self._receiver is not None:
            self._receiver.raise_unread_losses()
        return self._reader.get(
            handles, n_step, gamma, length, burn_in, cross_episodes, pad, channel, fields, out
        )
