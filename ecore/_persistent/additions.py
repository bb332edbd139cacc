"""What a user has added to an object, in a file: its subclass's name, and its attributes.

Plain data is stored. Of the class and of any other value only the name is, and `load` asks for it.
All of it lies in two arrays, so that the header stays small: a JSON text, and the arrays' bytes.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import itertools
import json
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from ecore._persistent.header import blaming_the_file
from ecore._persistent.state import Chunks, MissingArgumentError, Source, parts_of

_ADDED = "added"
_MAX_DEPTH = 50
_CONTAINERS: dict[str, Any] = {"tuple": tuple, "dict": dict, "OrderedDict": collections.OrderedDict}


def _encode(value: Any, arrays: list[NDArray[Any]], depth: int = 0) -> Any:
    """Raises ValueError for a value that would not come back as the same value and type."""
    kind = type(value)
    if depth > _MAX_DEPTH:
        raise ValueError("it is nested too deeply, or holds itself")
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in (list, tuple):
        items = [_encode(item, arrays, depth + 1) for item in value]
        return items if kind is list else {"tuple": items}
    if kind in (dict, collections.OrderedDict):
        return {kind.__name__: [_encode(list(pair), arrays, depth) for pair in list(value.items())]}
    if kind not in (np.ndarray, np.memmap) and not isinstance(value, np.generic):
        raise ValueError("it is not plain data")
    array = np.asarray(value)
    if array.dtype.hasobject or not array.itemsize:
        raise ValueError("its elements are not plain data")
    arrays.append(array)
    layout = [len(arrays) - 1, repr(npy.dtype_to_descr(array.dtype)), array.shape]
    return {"scalar" if isinstance(value, np.generic) else "array": layout}


def _decode(value: Any, blobs: list[NDArray[np.uint8]]) -> Any:
    if isinstance(value, list):
        return [_decode(item, blobs) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](_decode(content, blobs))
    number, description, shape = content
    # NumPy refuses to make Python objects from a buffer.
    dtype = npy.descr_to_dtype(ast.literal_eval(description))
    array = np.frombuffer(blobs[number].data, dtype).reshape(shape).copy()
    return array[()] if kind == "scalar" else array


def is_plain(value: Any) -> bool:
    """Whether it is made only of JSON's types, tuples, and NumPy's arrays and numbers."""
    with contextlib.suppress(ValueError):
        json.dumps(_encode(value, []))  # This refuses an integer that is too long to read back.
        return True
    return False


def pack(name: str, value: Any) -> dict[str, NDArray[Any] | Chunks]:
    """Two arrays that hold some plain data."""
    arrays: list[NDArray[Any]] = []
    encoded = _encode(value, arrays, -2)  # It may wrap values that are as deep as can be.
    sizes = [array.nbytes for array in arrays]
    text = json.dumps({"value": encoded, "sizes": sizes})
    parts = (part.view(np.uint8) for array in arrays for part in parts_of(array))
    return {
        f"{name}.json": np.frombuffer(text.encode(), np.uint8),
        f"{name}.bytes": Chunks(np.uint8, (sum(sizes),), parts),
    }


def unpack(source: Source, name: str) -> Any:
    text, joined = (source.read(f"{name}.{part}", np.uint8, (None,)) for part in ("json", "bytes"))
    with blaming_the_file(f"{name}.json is malformed"):
        saved = json.loads(text.tobytes())
        return _decode(saved["value"], np.split(joined, list(itertools.accumulate(saved["sizes"]))))


def to_arrays(
    subclass: type | None, attributes: dict[str, Any]
) -> dict[str, NDArray[Any] | Chunks]:
    if subclass is None and not attributes:
        return {}
    kept = {name: value for name, value in attributes.items() if is_plain(value)}
    class_name = None if subclass is None else f"{subclass.__module__}.{subclass.__qualname__}"
    return pack(_ADDED, [class_name, kept, [name for name in attributes if name not in kept]])


class Additions(NamedTuple):
    class_name: str | None
    kept: dict[str, Any]
    asked: list[str]

    @classmethod
    def read(cls, source: Source) -> Additions:
        if f"{_ADDED}.json" not in source:
            return cls(None, {}, [])
        with blaming_the_file("its added attributes are malformed"):
            class_name, kept, asked = unpack(source, _ADDED)
            kept = {str(name): value for name, value in kept.items()}
            return cls(class_name, kept, [str(name) for name in asked])

    def keywords(self, reserved: Collection[str]) -> dict[str, str]:
        """The attribute that each keyword gives. A name that `load` uses gets an underscore."""
        keywords = {}
        for name in self.asked:
            keyword = name
            while keyword in reserved or (keyword != name and keyword in self.asked):
                keyword += "_"
            keywords[keyword] = name
        return keywords

    def take(
        self, base: type, overrides: dict[str, Any], reserved: Collection[str]
    ) -> tuple[type | None, dict[str, Any]]:
        """The class and the attributes. What the caller gave for them leaves `overrides`."""
        keywords, subclass = self.keywords(reserved), overrides.pop("cls", None)
        if not (subclass is None or (isinstance(subclass, type) and issubclass(subclass, base))):
            raise TypeError(f"cls must be {base.__name__} or a subclass of it, got {subclass!r}")
        missing = [keyword for keyword in keywords if keyword not in overrides]
        lacks_class = self.class_name is not None and subclass is None
        if missing or lacks_class:
            needed = ", ".join(f"{name}=..." for name in ["cls"] * lacks_class + missing)
            raise MissingArgumentError(
                f"it was saved as a {self.class_name or base.__name__}, and files hold no classes, "
                f"functions or other objects: call ecore.load(path, {needed})"
            )
        return subclass, self.kept | {name: overrides.pop(key) for key, name in keywords.items()}
