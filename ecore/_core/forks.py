"""Lets an object put itself right in each process that is forked while it lives."""

import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

Target = TypeVar("Target")

# Targets are listed by id, since a user's subclass may be unhashable.
_targets = weakref.WeakValueDictionary[tuple[int, Callable[[Any], None]], Any]()


def call_in_forked_children(function: Callable[[Target], None], target: Target) -> None:
    """Has each forked child call `function(target)`. It does not keep the target alive."""
    _targets[id(target), function] = target


def _after_fork_in_child() -> None:
    for (_, function), target in list(_targets.items()):
        function(target)


os.register_at_fork(after_in_child=_after_fork_in_child)
