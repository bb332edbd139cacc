"""Tells the attributes that a user or a subclass gave an object from those that ecore gave it.

Ecore's own are the ones that its constructors set, and the ones that its classes declare. So an
attribute of ecore's that is first set later needs a default or an annotation in its class.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any

_own_names = collections.defaultdict[type, set[str]](set)


def is_ours(thing: Any) -> bool:
    """Whether ecore defines this class or function."""
    return str(thing.__module__).partition(".")[0] == "ecore"


def note_own_names(cls: type, names: Iterable[str]) -> None:
    _own_names[cls].update(names)


@functools.lru_cache(maxsize=256)
def _sets_of_own_names(cls: type) -> list[set[str]]:
    """The names that ecore's classes declare, and the sets that their constructors add to."""
    bases = list(filter(is_ours, cls.__mro__))
    declared = {name for base in bases for name in vars(base) if name.startswith("_")}
    declared.update(*map(inspect.get_annotations, bases))
    return [declared, *(_own_names[base] for base in bases)]


def own_names(cls: type) -> set[str]:
    return set().union(*_sets_of_own_names(cls))


@functools.lru_cache(maxsize=256)
def _slots(cls: type) -> dict[str, types.MemberDescriptorType]:
    return {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base) and not is_ours(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def added_attributes(thing: object) -> dict[str, Any]:
    """All that is not ecore's own, from the object's dict and from a subclass's slots."""
    cls: type = type(thing)
    own, attributes = own_names(cls), dict(getattr(thing, "__dict__", {}))
    for name, slot in _slots(cls).items():
        with contextlib.suppress(AttributeError):  # It was never set.
            attributes[name] = slot.__get__(thing)
    return {name: value for name, value in attributes.items() if name not in own}


def set_attributes(thing: object, attributes: dict[str, Any]) -> None:
    cls: type = type(thing)
    slots = _slots(cls)
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(thing, value)
        else:
            vars(thing)[name] = value


def _noting_names(cls: type, construct: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(construct)
    def noting(self: object, /, *arguments: Any, **options: Any) -> None:
        before = set(getattr(self, "__dict__", ()))
        construct(self, *arguments, **options)
        note_own_names(cls, set(getattr(self, "__dict__", ())) - before)

    return noting


class KeepsAttributes:
    """Makes the added attributes the state that pickle and copy carry, beside `__reduce__`'s own.

    A subclass may override `__getstate__` and `__setstate__`, as on any Python class.
    """

    __slots__ = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if is_ours(cls) and "__init__" in vars(cls):
            cls.__init__ = _noting_names(cls, cls.__init__)  # type: ignore[method-assign]

    def __getstate__(self) -> Any:
        return added_attributes(self)

    def __setstate__(self, state: Any) -> None:
        set_attributes(self, state)

    def _pickled_attributes(self) -> Any:
        state = self.__getstate__()
        if not isinstance(state, dict):
            return state
        if not state:
            return None
        own = own_names(type(self))  # An override often starts from all of vars(self).
        return {name: value for name, value in state.items() if name not in own} or None


def stand_in(base: type, subclass: type) -> type:
    """A class that behaves as `base` does, and whose objects can then be given `subclass`.

    Python lets an object change only to a class with the same slots.
    """
    if subclass.__basicsize__ == base.__basicsize__:
        return base
    overridden = {name for cls in subclass.__mro__ if cls not in base.__mro__ for name in vars(cls)}
    overridden -= {"__dict__", "__weakref__", "__module__", "__new__", "__init_subclass__"}
    members = {name: inspect.getattr_static(base, name) for name in overridden & set(dir(base))}
    return type(base.__name__, (subclass,), members | {"__slots__": ()})
