"""Finds backends by name, through the entry-point group ``ecore.backends``."""

from __future__ import annotations

import functools
import logging
import os
import sys
from typing import TYPE_CHECKING, Any

from ecore._core.checks import as_float
from ecore._core.locks import Lock
from ecore._core.options import keywords_of, unknown_option
from ecore.backends._base import API_VERSION, BackendUnavailableError, KnnBackend
from ecore.backends._routed import RoutedBackend

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "ecore.backends"

_log = logging.getLogger(GROUP)
# A fork waits for this lock, and so cannot catch the modules that discovery needs half imported.
_discovering = Lock()


class BackendOptionError(TypeError):
    """A backend was given an option that it does not take."""


def create(
    backend: str | type[KnnBackend], /, capacity: int, dim: int, **options: Any
) -> KnnBackend:
    """Make an empty index of ``capacity`` slots for keys of width ``dim``.

    The built-in backends have these options:

    - ``kdtree`` has ``recall``, from 0.9 to the default of 1. On average, searches find at least
      that share of the true k nearest. Below 1, ``"auto"`` means ``kdtree``.
    - ``faiss-gpu`` has ``device``, a CUDA number, which defaults to the thread's current GPU. The
      keys are on both the host and the device, and all tables on a device share at most 576 MiB of
      scratch memory. Other threads may capture CUDA graphs while it works. If ``device`` names
      another GPU, the current one gets a CUDA context too, unless CUDA_VISIBLE_DEVICES hides it.
    - ``torch`` has ``device``. The default is CUDA or ROCm if present, else MPS, else the CPU.
    - ``ray`` has those of `ecore.integrations.ray.RayBackend`.
    - ``numpy`` and ``faiss-cpu`` have none. While ``faiss-cpu`` searches for a batch, it lowers
      FAISS's global ``distance_compute_blas_threshold``, whose default makes batches much slower.

    Neither ``faiss-gpu`` nor ``torch`` has ever run on a GPU.

    Args:
        backend: A registered name, a `KnnBackend` subclass, or ``"auto"``: the name in
            ``ECORE_BACKEND`` if that is set, else ``faiss-gpu`` if there is a GPU for it, else
            ``kdtree``. When ``"auto"`` finds a GPU, each call goes to it or to a native tree,
            whichever is faster. The choice and its reason go to the logger ``ecore.backends``, at
            level INFO.
        capacity: The number of slots.
        dim: The keys' width.
        **options: The backend's own options, which are listed above.

    Raises:
        BackendUnavailableError: The backend is unknown or cannot run here. The message gives
            the cause and the fix; no other backend takes its place.
        TypeError: The backend does not take one of the options.
    """
    chosen, options = _heeding_recall(backend, options)
    return _build(*_resolve(chosen), capacity, dim, options, is_auto=backend == "auto")


def create_tables(
    backend: str | type[KnnBackend], count: int, capacity: int, dim: int, options: dict[str, Any]
) -> list[KnnBackend]:
    """As `create`, for the tables of one memory, which may share their trips to a device."""
    chosen, options = _heeding_recall(backend, options)
    name, cls = _resolve(chosen)
    _require_hooks_alone(name, cls)
    is_auto = backend == "auto"
    tables = [_build(name, cls, capacity, dim, options, is_auto=is_auto) for _ in range(count)]
    if count > 1:
        cls._join(tables)
    return tables


def _build(
    name: str,
    cls: type[KnnBackend],
    capacity: int,
    dim: int,
    options: dict[str, Any],
    *,
    is_auto: bool,
) -> KnnBackend:
    try:
        index = cls(capacity, dim, **options)
    except TypeError:
        who = f"the backend {name!r}" + ", which 'auto' chose," * is_auto
        if message := unknown_option(who, options, _options_of(cls), _backends_taking):
            raise BackendOptionError(message) from None
        raise
    index.name = name
    return index


def _options_of(cls: type[KnnBackend]) -> tuple[str, ...] | None:
    return keywords_of(cls.__init__, 3)  # After self, the capacity and the width.


def _backends_taking(option: str) -> str:
    """A sentence that names the built-in ones. Plug-ins are not imported for an error's sake."""
    names = [
        repr(name)
        for name, (entry, *_) in sorted(_discover(tuple(sys.path)).items())
        if entry.module.startswith("ecore.") and option in (_options_of(entry.load()) or ())
    ]
    return f"That option is for the backend {' or '.join(names)}." if names else ""


def _heeding_recall(
    backend: str | type[KnnBackend], options: dict[str, Any]
) -> tuple[str | type[KnnBackend], dict[str, Any]]:
    """Below a recall of 1, "auto" means the tree. At 1, it chooses as if none were asked for."""
    if backend != "auto" or "recall" not in options:
        return backend, options
    if as_float(options["recall"], "recall", 0.9, 1) < 1:
        return "kdtree", options
    return backend, {name: value for name, value in options.items() if name != "recall"}


def _require_hooks_alone(backend: str, cls: type[KnnBackend]) -> None:
    """Refuses a backend that would miss a memory's writes, and so return wrong neighbours."""
    for name in ("set", "remove", "clear"):
        if getattr(cls, name) is not getattr(KnnBackend, name):
            raise TypeError(
                f"the backend {backend!r} overrides {name}(), which a memory never calls: move "
                f"that code to on_{name}()"
            )
    if cls.on_set is not KnnBackend.on_set and cls.on_clear is KnnBackend.on_clear:
        raise TypeError(
            f"the backend {backend!r} overrides on_set() alone, and so would keep the keys that "
            "a memory clears: give it on_clear() too"
        )


def resolve(backend: str | type[KnnBackend]) -> type[KnnBackend]:
    """Return the usable class that `create` would build, and raise as it does."""
    return _resolve(backend)[1]


def available() -> list[str]:
    """Return the names of the backends that are usable on this machine, sorted.

    This imports every registered backend, and so the libraries under them.
    """
    return [name for name in registered() if why_unusable(name) is None]


def registered() -> list[str]:
    """Return the names of all installed backends, usable or not, without importing any."""
    return sorted(_discover(tuple(sys.path)))


def why_unusable(name: str) -> str | None:
    """Return the cause and the fix if the named backend cannot run here, else None."""
    try:
        _load(name)
    except BackendUnavailableError as error:
        return str(error)
    return None


def choose() -> tuple[str, str]:
    """Return the name that ``"auto"`` stands for, and the reason."""
    return _choose()[:2]


def auto_routes() -> bool:
    """Tell whether ``"auto"`` sends each call to a GPU or to a native tree here."""
    return _choose()[2] is not None


def _choose() -> tuple[str, str, type[KnnBackend] | None]:
    """As `choose`, with the class if that is not the one registered under the name."""
    named = os.environ.get("ECORE_BACKEND", "").strip()
    if named and named != "auto":
        return named, "ECORE_BACKEND names it", None
    try:
        return "faiss-gpu", "a GPU was found", _require_usable("faiss-gpu", RoutedBackend)
    except BackendUnavailableError as error:
        return "kdtree", str(error), None


def _resolve(backend: str | type[KnnBackend]) -> tuple[str, type[KnnBackend]]:
    if isinstance(backend, type) and issubclass(backend, KnnBackend):
        return backend.name, _require_usable(backend.name, backend)
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a name or a KnnBackend subclass, got {backend!r}")
    if backend == "auto":
        backend, reason, routed = _choose()
        _log.info("'auto' chose the backend %r: %s", backend, reason)
        if routed:
            return backend, routed
    return backend, _load(backend)


def _load(name: str) -> type[KnnBackend]:
    entry = _entry_point(name)
    try:
        cls = entry.load()
    except (Exception, SystemExit) as error:
        cause = f"loading {_describe(entry)} raised {type(error).__name__}: {error}"
        raise _unusable(name, cause, "repair or reinstall that package") from error
    if not (isinstance(cls, type) and issubclass(cls, KnnBackend)):
        cause = f"{_describe(entry)} is not a subclass of KnnBackend"
        raise _unusable(name, cause, "correct that package's entry point")
    return _require_usable(name, cls)


def _require_usable(name: str, cls: type[KnnBackend]) -> type[KnnBackend]:
    if cls.api_version != API_VERSION:
        cause = f"it has api_version {cls.api_version!r}, and this ecore supports {API_VERSION}"
        raise _unusable(name, cause, "install matching versions of ecore and the plug-in")
    try:
        cls.check_usable()
    except (Exception, SystemExit) as error:
        raise _unusable(name, str(error) or type(error).__name__, cls.install_hint) from error
    return cls


def _unusable(name: str, cause: str, fix: str) -> BackendUnavailableError:
    advice = f" To fix it: {fix}" if fix else ""
    return BackendUnavailableError(f"backend {name!r} is unusable: {cause.rstrip('.')}.{advice}")


def _entry_point(name: str) -> EntryPoint:
    if not (entries := _discover(tuple(sys.path)).get(name)):
        _discover.cache_clear()  # It may have been installed since the last look.
        entries = _discover(tuple(sys.path)).get(name)
    if not entries:
        installed = ", ".join(registered()) or "none, so ecore itself needs `pip install`"
        raise BackendUnavailableError(f"no backend is named {name!r}; installed: {installed}")
    if len(entries) > 1:
        cause = f"the name is claimed by {' and '.join(sorted(map(_describe, entries)))}"
        raise _unusable(name, cause, "uninstall one, or pass the class in place of the name")
    return entries[0]


def _describe(entry: EntryPoint) -> str:
    return f"{entry.value} (package {entry.dist.name})" if entry.dist else entry.value


@functools.lru_cache(maxsize=1)
def _discover(path: tuple[str, ...]) -> dict[str, list[EntryPoint]]:
    with _discovering:
        return _read_entry_points(path)


def _read_entry_points(path: tuple[str, ...]) -> dict[str, list[EntryPoint]]:
    # Imported here because it takes longer to import than ecore does.
    from importlib.metadata import distributions

    found: dict[str, list[EntryPoint]] = {}
    packages = set()
    for package in distributions(path=list(path)):
        try:
            entries = package.entry_points.select(group=GROUP)
            if not entries or package.name in packages:  # The first copy on the path wins.
                continue
            packages.add(package.name)
        except Exception as error:
            # One package's damaged metadata must not hide the other packages' backends.
            _log.debug("skipped a package with unreadable entry points: %r", error)
            continue
        for entry in entries:
            found.setdefault(entry.name, []).append(entry)
    return found
