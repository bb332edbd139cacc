"""Lets an object put itself right in each process that is forked while it lives."""

import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

Target = TypeVar("Target")

# Targets are listed by id, since a user's subclass may be unhashable.
_targets = weakref.WeakValueDictionary[tuple[int, Callable[[Any], None]], Any]()
_forks = 0


def call_in_forked_children(function: Callable[[Target], None], target: Target) -> None:
    """Has each forked child call `function(target)`. It does not keep the target alive."""
    _targets[id(target), function] = target


def count_forks() -> int:
    """How many forks this process and its ancestors have begun. A child counts its own."""
    return _forks


def _before_fork() -> None:
    global _forks
    _forks += 1


def _after_fork_in_child() -> None:
    for (_, function), target in list(_targets.items()):
        function(target)


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
