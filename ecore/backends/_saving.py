"""How the files of memories and buffers name their backend, and how loading picks one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ecore._persistent.state import MissingArgumentError, Source, State, UnusableArgumentError
from ecore.backends._base import BackendUnavailableError, KnnBackend
from ecore.backends._registry import BackendOptionError, auto_routes

Backend = str | type[KnnBackend]


def backend_to_save(backend: Backend, options: Mapping[str, Any], built: KnnBackend) -> Backend:
    """Options suit only the backend that took them, so with any, "auto" is saved as its choice.

    A routed index stays "auto", as that choice's name would mean the GPU for every call.
    """
    return built.name if backend == "auto" and options and built._router is None else backend


def save_backend(state: State, backend: Backend, options: dict[str, Any]) -> None:
    """Adds "backend" and "backend_options" to the config, or else to what no file can hold."""
    (state.config if isinstance(backend, str) else state.unsaved)["backend"] = backend
    (state.config if _are_plain(options) else state.unsaved)["backend_options"] = options


@contextlib.contextmanager
def loading_backend(
    source: Source, backend: Backend | None, options: Mapping[str, Any] | None
) -> Iterator[dict[str, Any]]:
    """Gives the arguments `backend` and `backend_options`: the caller's, or else those saved.

    Build the object inside the block, which explains what to do if its saved backend is missing.
    """
    saved, saved_options = source.config.get("backend"), source.config.get("backend_options")
    chosen = source.argument("backend", saved) if backend is None else backend
    is_as_saved = chosen == saved or (saved is None and not isinstance(chosen, str))
    has_own_options = options is not None
    if options is None and is_as_saved:
        if saved_options is None:
            raise MissingArgumentError(
                "files hold only backend options that are numbers, strings or None: "
                "call ecore.load(path, backend_options=...)"
            )
        source.require(_are_plain(saved_options), "backend_options must hold plain values")
        # Those saved with "auto" choose a GPU, and there may be none here.
        is_moot = saved == "auto" and saved_options and not auto_routes()
        options = None if is_moot else saved_options
    try:
        yield {"backend": chosen, "backend_options": options}
    except BackendOptionError as error:
        if not has_own_options:
            raise
        raise UnusableArgumentError(f"backend_options: {error}") from None
    except BackendUnavailableError as error:
        if backend is not None:
            raise
        raise BackendUnavailableError(
            f"{str(error).rstrip('.')}. The memory was saved with backend={saved!r}. "
            "To open it on another, call ecore.load(path, backend='kdtree')."
        ) from error


def _are_plain(options: object) -> bool:
    """Files hold no nested options: some, such as a Ray actor's, can name a program to run."""
    return isinstance(options, dict) and all(
        isinstance(value, str | int | float | None) for value in options.values()
    )
