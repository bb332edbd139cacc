"""Tells whether the program has a `GradScaler`, of which a backward pass shows no sign.

torch keeps no list of scalers and has no hook for them, so they are found through the garbage
collector. That search takes milliseconds. But each instance holds a reference to its class, so it
is repeated only when the number of such references has changed.
"""

from __future__ import annotations

import functools
import gc
import sys
import weakref

from torch.amp.grad_scaler import GradScaler


def has_enabled_scaler() -> bool:
    if not any(scaler.is_enabled() for scaler in _scalers()):
        return False
    gc.collect()  # A scaler that is garbage does not count.
    return any(scaler.is_enabled() for scaler in _scalers())


def _scalers() -> list[GradScaler]:
    references = sum(map(sys.getrefcount, _with_subclasses(GradScaler)))
    found = [reference() for reference in _search(references)]
    if None in found:  # A new scaler may have taken over a dead one's share of the count.
        _search.cache_clear()
        found = [reference() for reference in _search(references)]
    return [scaler for scaler in found if scaler is not None]


@functools.lru_cache(maxsize=1)
def _search(references: int) -> list[weakref.ref[GradScaler]]:
    referrers = gc.get_referrers(*_with_subclasses(GradScaler))
    return [weakref.ref(one) for one in referrers if issubclass(type(one), GradScaler)]


def _with_subclasses(cls: type[GradScaler]) -> list[type[GradScaler]]:
    return [cls, *(one for child in cls.__subclasses__() for one in _with_subclasses(child))]
