"""Keeps private modules' names out of pickles, so that those modules are free to move."""

from collections.abc import Callable
from typing import TypeVar

Class = TypeVar("Class", bound=type)


def public_in(module: str) -> Callable[[Class], Class]:
    """Has a class name this public module as its own."""

    def rename(cls: Class) -> Class:
        cls.__module__ = module
        return cls

    return rename
