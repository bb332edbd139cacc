"""A dictionary's state as named tensors, which `torch.load` opens under its defaults."""

from __future__ import annotations

import json
from collections.abc import Mapping

import torch

from ecore._persistent import _restore
from ecore._persistent.state import FORMAT_VERSION, MemorySource, whole_copy
from ecore.episodic import DifferentiableDictionary

# These give the stored arrays their meaning. Other options stay the loading dictionary's own, as a
# layer's hyperparameters do.
_MUST_MATCH = (
    "capacity",
    "dim",
    "num_actions",
    "metric",
    "payload_shape",
    "payload_dtype",
    "extras",
)


def state_tensors(dictionary: DifferentiableDictionary) -> dict[str, torch.Tensor]:
    """A copy of each of its arrays, and under "header" the format and the config, as JSON."""
    with dictionary._lock:
        state = dictionary._state()
        tensors = {name: torch.from_numpy(whole_copy(one)) for name, one in state.arrays.items()}
    header = json.dumps({"version": FORMAT_VERSION, "config": state.config})
    return {"header": torch.frombuffer(bytearray(header.encode()), dtype=torch.uint8), **tensors}


def load_state_tensors(
    dictionary: DifferentiableDictionary, tensors: Mapping[str, torch.Tensor]
) -> None:
    """Replaces the dictionary's contents in place, or raises ValueError and changes nothing."""
    arrays = {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
    if (text := arrays.pop("header")).dtype != "uint8":
        raise ValueError("its tensors were cast or averaged, but entries can only be copied whole")
    header = json.loads(text.tobytes())
    if header["version"] > FORMAT_VERSION:
        raise ValueError(f"it has format version {header['version']}: upgrade ecore to load it")
    with dictionary._lock:
        own = dictionary._state()
        config = json.loads(json.dumps(own.config))
        for name in _MUST_MATCH:
            if (saved := header["config"].get(name)) != config.get(name):
                raise ValueError(f"its {name} is {saved!r}, but this one's is {config.get(name)!r}")
        source = MemorySource(config, arrays, header["version"])
        vars(dictionary).update(vars(_restore(dictionary._kind, source, own.unsaved)))
