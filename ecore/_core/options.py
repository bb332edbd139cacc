"""Refuses an assignment to a constructor's option, which would read back and do nothing."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from ecore._core.public import Class


class _StoredOption:
    """Lets the constructor assign once. It has no `__get__`, so reads cost nothing extra."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __set__(self, owner: object, value: object) -> None:
        if self._name in vars(owner):
            self.refuse(owner, value)
        vars(owner)[self._name] = value

    def refuse(self, owner: object, value: object) -> NoReturn:
        name, kind = self._name, type(owner).__name__
        raise AttributeError(
            f"{name} cannot be assigned once this {kind} is built: pass {name}= to its constructor"
            + (", or call reseed()" if name == "seed" and hasattr(owner, "reseed") else "")
        )


class _HiddenOption(_StoredOption):
    """An option that is not an attribute at all."""

    def __set__(self, owner: object, value: object) -> None:
        self.refuse(owner, value)

    def __get__(self, owner: object, cls: type) -> Any:
        if owner is None:
            return self
        if self._name in vars(owner):  # Loading may have set an attribute of the user's.
            return vars(owner)[self._name]
        raise AttributeError(f"{cls.__name__!r} object has no attribute {self._name!r}")


def fixed_options(
    *, stored: Collection[str] = (), assignable: Collection[str] = ()
) -> Callable[[Class], Class]:
    """Has a class raise AttributeError when one of its constructor's arguments is assigned to.

    The constructor keeps the `stored` ones as attributes. The `assignable` ones are attributes too,
    which the class reads at each use. A name that the class defines, as a property, is left alone.
    """

    def fix(cls: Class) -> Class:
        for name, parameter in list(inspect.signature(vars(cls)["__init__"]).parameters.items())[
            1:
        ]:
            is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if is_named and name not in assignable and not hasattr(cls, name):
                setattr(cls, name, (_StoredOption if name in stored else _HiddenOption)(name))
        return cls

    return fix
