"""Reads a buffer's options from an environment, through its wrappers, importing none of them."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from ecore._fields.nesting import require_within_limits
from ecore._fields.spaces import from_space, gymnasium_classes, is_gymnasiums

_MODES = {"nextstep": "next_step", "samestep": "same_step", "disabled": "disabled"}
_WRAPPERS = {"Wrapper", "VectorWrapper", "VectorEnvWrapper"}
_OBSERVATION_WRAPPERS = {"NormalizeObservation", "ObservationWrapper"}
_ARRAY_SPACES = {"Box", "Discrete", "MultiBinary", "MultiDiscrete"}
_SPACES = {"obs": "observation_space", "action": "action_space"}


def env_options(env: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """ReplayBuffer's keyword arguments for an environment, with the caller's `options` on top."""
    layers = _layers(env)
    if _is_vector(layers):
        found = {"num_envs": _first(layers, "num_envs"), **options}
        if "autoreset" not in options:
            found["autoreset"] = _vector_autoreset(layers)
        if found["autoreset"] == "same_step":
            _refuse_unwrapped_final_observations(layers)
        is_ale = any(cls.__module__.startswith("ale_py.") for cls in type(layers[-1]).__mro__)
        if is_ale and found["autoreset"] in ("next_step", "same_step"):
            found["_required_argument"] = "info"
        spaces = {name: _space_of_one(layers, space) for name, space in _SPACES.items()}
    elif _own(env, "step_wait"):
        raise TypeError(
            "env must be a Gymnasium environment or vector environment, got a "
            f"{type(env).__name__}: for Stable-Baselines3, use ecore.integrations.sb3"
        )
    elif hasattr(env, "observation_space") and hasattr(env, "action_space"):
        found = {"autoreset": _single_autoreset(layers), **options}
        if found["autoreset"] in ("next_step", "same_step") and "autoreset" not in options:
            found["_required_argument"] = "truncated"
        if found["autoreset"] == "same_step":
            resets = ["AutoResetWrapper" in gymnasium_classes(layer) for layer in layers]
            _refuse_unwrapped_final_observations(
                layers[: resets.index(True) + 1] if any(resets) else []
            )
        spaces = {name: (getattr(env, space), False) for name, space in _SPACES.items()}
    else:
        raise TypeError(f"env must be a Gymnasium environment or vector environment, got {env!r}")
    return found | {
        name: from_space(space, name, options.get(name), images=name == "obs", batched=batched)
        for name, (space, batched) in spaces.items()
    }


def _layers(env: Any) -> list[Any]:
    """The environment's wrappers, outermost first, and last what they wrap."""
    layers = [env]
    while True:
        layer = layers[-1]
        is_wrapper = gymnasium_classes(layer) & _WRAPPERS or hasattr(type(layer), "__getattr__")
        inner = getattr(layer, "__dict__", {}).get("env") if is_wrapper else None
        if inner is None or any(inner is outer for outer in layers):
            return layers
        layers.append(inner)


def _own(layer: Any, name: str) -> Any:
    """An attribute or None. Gymnasium 0.29's wrappers would warn as they passed the question on."""
    try:
        return (object.__getattribute__ if gymnasium_classes(layer) else getattr)(layer, name)
    except AttributeError:
        return None


def _first(layers: list[Any], name: str) -> Any:
    return next((value for one in layers if (value := _own(one, name)) is not None), None)


def _is_vector(layers: list[Any]) -> bool:
    """Isaac Lab's and ManiSkill's environments are batched, but wear single ones' wrappers."""
    single = _first(layers, "single_observation_space")
    if single is None or _own(layers[0], "single_observation_space") is not None:
        return single is not None
    # A wrapper such as ManiSkill's CPUGymWrapper takes the axis off a batch of one.
    return bool(_first(layers, "num_envs") != 1 or _first(layers, "observation_space") != single)


def _space_of_one(layers: list[Any], name: str) -> tuple[Any, bool]:
    """One environment's space, or if that is out of date the batch's, and which of the two it is.

    A wrapper that changes the batch's space often leaves the single one as it was.
    """
    single = _first(layers, f"single_{name}")
    for wrapper in layers[:-1]:
        own = vars(wrapper)
        if own.get(f"single_{name}", own.get(f"_single_{name}")) is not None:
            break
        if (space := own.get(f"_{name}")) is not None:
            for declared in space, single:
                require_within_limits(declared, name)
            return space, _is_batched(space, single, _first(layers, "num_envs"))
    return single, False


def _is_batched(space: Any, single: Any, num_envs: int) -> bool:
    """Wrappers are often given one environment's space, which may start with `num_envs` by chance.

    It shows in an array that lacks the axis, or that is shaped as it is in the single space.
    """
    shapes, singles = _array_shapes(space), _array_shapes(single)
    return bool(shapes) and all(
        shape[:1] == (num_envs,) and shape != singles.get(path) for path, shape in shapes.items()
    )


def _array_shapes(space: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Any]:
    """The shape of each array in a space, by the keys that lead to it."""
    kinds = gymnasium_classes(space)
    if not kinds & {"Dict", "Tuple"}:
        return {path: tuple(space.shape)} if kinds & _ARRAY_SPACES else {}
    shapes: dict[tuple[Any, ...], Any] = {}
    for key, part in space.spaces.items() if "Dict" in kinds else enumerate(space.spaces):
        shapes |= _array_shapes(part, (*path, key))
    return shapes


def _vector_autoreset(layers: list[Any]) -> str:
    base = layers[-1]
    if isinstance(resets := _own(base, "auto_reset"), bool):  # ManiSkillVectorEnv
        return "same_step" if resets else "disabled"
    # The attribute comes first: ale-py writes its mode into a metadata dict that is shared.
    mode = _first([base, _own(base, "unwrapped")], "autoreset_mode")
    if mode is None:
        mode = (_first(layers, "metadata") or {}).get("autoreset_mode")
    if mode is None:
        name = _unstated_mode(base)
    else:
        name = _MODES.get(str(getattr(mode, "value", mode)).replace("_", "").lower())
    if name is None:
        raise ValueError(
            f"the vector environment's autoreset mode is {mode!r}: "
            "pass autoreset='next_step', 'same_step' or 'disabled'"
        )
    return name


def _unstated_mode(env: Any) -> str | None:
    """The mode of the libraries and versions that have only one, and do not state it."""
    packages = {cls.__name__: cls.__module__.partition(".")[0] for cls in type(env).__mro__}
    if "VectorEnv" in gymnasium_classes(env):
        version = getattr(sys.modules.get(packages["VectorEnv"]), "__version__", "")
        if version.startswith("0."):
            return "same_step"
        return "next_step" if version.startswith("1.0.") else None
    if "mani_skill" in packages.values():  # Without ManiSkillVectorEnv, nothing resets it.
        return "disabled"
    return "same_step" if _own(env, "is_vector_env") else None  # Isaac Lab


def _single_autoreset(layers: list[Any]) -> str | None:
    kinds = set[str]().union(*map(gymnasium_classes, layers))
    if "AutoResetWrapper" in kinds:  # Gymnasium 0.29's
        return "same_step"
    return "next_step" if "Autoreset" in kinds else None


def _refuse_unwrapped_final_observations(layers: list[Any]) -> None:
    """Gymnasium's wrappers for single environments do not look into a batch's info.

    One that has a `step` of the user's may do so, and is trusted.
    """
    for wrapper in layers[:-1]:
        kinds, cls = gymnasium_classes(wrapper), type(wrapper)
        if "Wrapper" in kinds and kinds & _OBSERVATION_WRAPPERS and is_gymnasiums(cls.step):
            raise ValueError(
                f"{cls.__name__} changes this environment's observations, but not the final "
                "ones in its info, so each episode's last next_obs would be wrong. Put it beneath "
                "what resets them, give the wrapper a step that changes info's too, or store "
                "the unwrapped observations and transform the batches that you sample"
            )
