"""A sharded buffer's `sample` and `sample_sequences`."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ecore._core.checks import as_int
from ecore.integrations.ray._base import ShardedBase, random_for
from ecore.integrations.ray._drawing import (
    merged,
    owners_of_draws,
)
from ecore.integrations.ray._refusals import refuse_restricted_draws
from ecore.integrations.ray._writing import raise_unread_losses
from ecore.replay import LinearSchedule, Prioritized
from ecore.replay._bindings.batch import copied_to
from ecore.replay._config import MAX_CAPACITY
from ecore.replay._policies import beta_at
from ecore.replay._reading import Batch


class DrawsFromShards(ShardedBase):
    """Splits each batch over the shards by their totals."""

    def sample(self, batch_size: int, **options: Any) -> Batch:
        """As `ReplayBuffer.sample`, with probabilities and weights over all shards.

        Raises ValueError for `newest` and `pinned_fraction`.
        """
        return self._draw("sample", batch_size, self._layout.window_keys, **options)

    def sample_sequences(self, batch_size: int, length: int, **options: Any) -> Batch:
        """As `ReplayBuffer.sample_sequences`, with probabilities and weights over all shards.

        Raises ValueError for `full`, `newest` and `pinned_fraction`.
        """
        keys = self._layout.sequence_keys
        return self._draw("sample_sequences", batch_size, keys, length=length, **options)

    def _draw(
        self,
        method: str,
        batch_size: int,
        usual: tuple[str, ...],
        /,
        *,
        beta: float | LinearSchedule | None = None,
        step: int | None = None,
        fields: Iterable[str] | None = None,
        out: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Batch:
        raise_unread_losses(self._shards)
        refuse_restricted_draws(options)
        count = as_int(batch_size, "batch_size", 0, MAX_CAPACITY)
        name = list(self._config.channels)[self._converter.channel_number(options.get("channel"))]
        sampler: Any = self._config.channels[name]
        beta = getattr(sampler, "beta", 0.0) if beta is None else beta
        power = beta_at(beta, self._batches[name] if step is None else step)
        keys = usual if fields is None else (fields,) if isinstance(fields, str) else (*fields,)

        if self._count == 1:  # Its own totals are the whole's, which spares a round trip.
            call = method, (count,), options | {"fields": keys, "beta": power}
            batch = merged(self._shards.call("call", {0: call}), np.zeros(count, np.int64), 1)
        else:
            batch = self._draw_by_totals(method, count, name, keys, power, options)
        result: Batch = copied_to(batch, out)
        self._batches[name] += 1
        return result

    def _draw_by_totals(
        self,
        method: str,
        count: int,
        channel: str | None,
        keys: tuple[str, ...],
        beta: float,
        options: dict[str, Any],
    ) -> Any:
        sampler: Any = self._config.channels[channel]
        weighted = isinstance(sampler, Prioritized) and "weight" in keys
        options = options | {"fields": (*keys, "priority") if weighted else keys}
        stats = self._everywhere("_priority_stats", channel, options.get("pinned_only", False))
        _, masses, least, _ = np.array(stats).T
        if not masses.any():
            raise ValueError("there is nothing to draw: no shard has a step of positive priority")
        random = random_for(self._entropy, 1, sum(self._batches.values()) - self._reseeded_at)
        owners = owners_of_draws(random, sampler.draw, masses, count)
        counts = collections.Counter(owners.tolist()) or {int(masses.argmax()): 0}
        calls = {shard: (method, (rows,), options) for shard, rows in counts.items()}
        batch = merged(self._shards.call("call", calls), owners, self._count)

        if weighted:
            priorities = batch["priority"] if "priority" in keys else batch.pop("priority")
            # The batch's own count too: another process may have lowered them since the totals.
            smallest = priorities.min(
                initial=least.min() if sampler.normalize == "buffer" else np.inf
            )
            batch["weight"][:] = (smallest / priorities) ** (sampler.alpha * beta)
        return batch
