"""Refuses an option that is not taken, and an assignment to one, which would do nothing."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn

from ecore._core.public import Class


@functools.lru_cache(maxsize=256)
def keywords_of(function: Callable[..., Any], skipped: int = 1) -> tuple[str, ...] | None:
    """The keywords that a function takes after its first parameters, or None if it takes any."""
    parameters = list(inspect.signature(function).parameters.values())
    if any(one.kind is one.VAR_KEYWORD for one in parameters):
        return None
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    keyword_only = [one for one in parameters[:skipped] if one.kind is one.KEYWORD_ONLY]
    return tuple(one.name for one in keyword_only + parameters[skipped:] if one.kind in named)


def unknown_option(
    who: str, given: Iterable[Any], taken: Collection[str] | None, advice: Callable[[Any], str]
) -> str | None:
    """The message that refuses the first option that is not `taken`, if there is one.

    `advice` gives a sentence on where that option belongs, or an empty string.
    """
    for name in given:
        if taken is not None and name not in taken:
            public = ", ".join(one for one in taken if not one.startswith("_")) or "no options"
            return f"{who} does not take {name!r}. It takes {public}. {advice(name)}".rstrip()
    return None


def _explaining_options(cls: type, construct: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(construct)
    def explaining(self: object, /, *arguments: Any, **options: Any) -> None:
        try:
            construct(self, *arguments, **options)
        except TypeError:
            who = (type(self) if cls.__name__.startswith("_") else cls).__name__
            taken = keywords_of(construct)
            has_backend = "backend_options" in (taken or ())
            advice = "A backend's own options go in backend_options." * has_backend
            if message := unknown_option(who, options, taken, lambda _: advice):
                raise TypeError(message) from None
            raise

    return explaining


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
    The constructor's error for an unknown option also lists the options that it takes.
    """

    def fix(cls: Class) -> Class:
        construct = vars(cls)["__init__"]
        cls.__init__ = _explaining_options(cls, construct)  # type: ignore[misc]
        for name, parameter in list(inspect.signature(construct).parameters.items())[1:]:
            is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if is_named and name not in assignable and not hasattr(cls, name):
                setattr(cls, name, (_StoredOption if name in stored else _HiddenOption)(name))
        return cls

    return fix
