"""Reads what autoreset needs from an environment's `info`: a dict, or a list with one per row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_CLOCK = "episode_frame_number"


def frame_numbers(info: Any) -> Any:
    """The emulator's frame number within the episode, for each row, if `info` has it."""
    if isinstance(info, Mapping):
        return info.get(_CLOCK)
    if not isinstance(info, list | tuple) or not all(isinstance(one, Mapping) for one in info):
        raise TypeError(f"info must be a dict or a list of dicts, got {type(info).__name__}")
    return [one[_CLOCK] for one in info] if all(_CLOCK in one for one in info) else None


def final_observation(info: Any, row: int | None) -> Any:
    """The last observation of the episode that ended in this row; None stands for no row axis."""
    try:
        if isinstance(info, Mapping):
            final = info["final_obs"] if row is None else _pick(info["final_obs"], row)
        else:
            final = info[row or 0]["final_obs"]
    except (LookupError, TypeError):
        final = None
    if final is None:
        where = "" if row is None else f"[{row}]"
        raise ValueError(
            f"with autoreset='same_step', info['final_obs']{where} must hold the last observation "
            "of the episode that ended, but it is missing: pass the info that the step returned"
        )
    return final


def _pick(finals: Any, row: int) -> Any:
    if isinstance(finals, Mapping):
        return {key: _pick(part, row) for key, part in finals.items()}
    return finals[row]
