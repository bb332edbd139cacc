"""Reads what autoreset needs from an environment's `info`: a dict, or a list with one per row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_CLOCK = "episode_frame_number"


def frame_numbers(info: Any) -> Any:
    """Each row's frame number within its game, if `info` may report a lost life with no reset."""
    if isinstance(info, Mapping):
        return _clock(info)
    if not isinstance(info, list | tuple) or not all(isinstance(one, Mapping) for one in info):
        raise TypeError(f"info must be a dict or a list of dicts, got {type(info).__name__}")
    clocks = [_clock(one) for one in info]
    return None if any(clock is None for clock in clocks) else clocks


def _clock(info: Mapping[str, Any]) -> Any:
    # Only ale-py's own vector environment, which adds "env_id", goes on without a reset. Gymnasium
    # resets separate emulators at every termination, even if a wrapper keeps their game running.
    separate_emulators = "frame_number" in info and "env_id" not in info
    return None if separate_emulators else info.get(_CLOCK)


def final_observation(info: Any, row: int | None, rows: int) -> Any:
    """The last observation of the episode that ended in one of `rows`; None means no row axis."""
    try:
        if isinstance(info, Mapping):
            final = info["final_obs"] if row is None else _pick(info["final_obs"], row, rows)
        else:
            final = _pick(info, row or 0, rows)["final_obs"]
    except (LookupError, TypeError):
        final = None
    if final is None:
        where = "" if row is None else f"[{row}]"
        raise ValueError(
            f"with autoreset='same_step', info['final_obs']{where} must hold the last observation "
            "of the episode that ended, but it is missing: pass the info that the step returned"
        )
    return final


def _pick(entries: Any, row: int, rows: int) -> Any:
    if isinstance(entries, Mapping):
        return {key: _pick(part, row, rows) for key, part in entries.items()}
    if len(entries) != rows:
        raise ValueError(
            f"info must have a 'final_obs' entry for each of the {rows} environments in this "
            f"call, in their order, got {len(entries)}"
        )
    return entries[row]
