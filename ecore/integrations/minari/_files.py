"""Puts a dataset on disk whole or not at all, also when the disk fills or the process is killed.

HDF5 can crash the interpreter once one of its writes has failed. So the disk's room for episodes
is claimed first, by lengthening the file. HDF5 writes into that tail, and cuts off the rest.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import minari
import numpy as np
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from minari.namespace import NAMESPACE_METADATA_FILENAME
from minari.storage import get_dataset_path

from ecore._fields.nesting import map_leaves

_SPARE_BYTES = 1 << 16
_BATCH_BYTES = 1 << 20
_BYTES_FOR_EACH_TEXT = 40
_BYTES_FOR_EACH_ARRAY = 1 << 14


@contextlib.contextmanager
def new_dataset(dataset_id: str, arguments: dict[str, Any]) -> Iterator[MinariStorage]:
    """An empty dataset under a hidden name, which takes its id once the block has succeeded."""
    folder = get_dataset_path(dataset_id)
    hidden = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}.partial")
    new_namespaces = [parent for parent in folder.parents if not parent.exists()]
    with tempfile.TemporaryFile(dir=get_dataset_path()) as probe:
        _lengthen(probe, _SPARE_BYTES)
    try:
        try:
            minari.create_dataset_from_buffers(dataset_id, [], **arguments)
            folder.rename(hidden)
        except BaseException as error:
            # If another process took the id just now, the folder is that one's.
            if not isinstance(error, FileExistsError) and f"{dataset_id} already" not in str(error):
                shutil.rmtree(folder, ignore_errors=True)
            raise
        yield MinariStorage.read(hidden / "data")
        hidden.rename(folder)
    except BaseException:
        shutil.rmtree(hidden, ignore_errors=True)
        for namespace in filter(Path.exists, new_namespaces):
            if set(os.listdir(namespace)) <= {NAMESPACE_METADATA_FILENAME}:
                shutil.rmtree(namespace, ignore_errors=True)
        raise


def write_episodes(storage: MinariStorage, episodes: Iterable[EpisodeBuffer]) -> None:
    """Raises OSError if the disk has no room for them."""
    if storage.FORMAT != "hdf5":
        storage.update_episodes(episodes)
        return
    (path,) = storage.data_path.glob("*.hdf5")
    for batch, nbytes in _batches(episodes):
        # The list of the episodes' names moves to a place twice as large from time to time.
        nbytes += 64 * storage.total_episodes + _SPARE_BYTES
        with path.open("r+b") as file:
            _lengthen(file, nbytes)
        storage.update_episodes(batch)


def _batches(episodes: Iterable[EpisodeBuffer]) -> Iterator[tuple[list[EpisodeBuffer], int]]:
    """Groups short episodes, as opening the file is slow. Each group comes with its most bytes."""
    batch, nbytes = [], 0
    for episode in episodes:
        batch.append(episode)
        nbytes += _most_bytes(episode)
        if nbytes >= _BATCH_BYTES:
            yield batch, nbytes
            batch, nbytes = [], 0
    if batch:
        yield batch, nbytes


def _most_bytes(episode: EpisodeBuffer) -> int:
    """More than the episode takes in HDF5, which pads each array to whole chunks."""
    sizes: list[int] = []
    flags = (episode.terminations, episode.truncations)
    arrays = (episode.observations, episode.actions, episode.rewards, flags, episode.infos)
    map_leaves(lambda rows: sizes.append(_bytes_of(rows)), arrays)
    return 3 * sum(sizes) + _BYTES_FOR_EACH_ARRAY * len(sizes)


def _bytes_of(rows: Any) -> int:
    if isinstance(rows, list) and isinstance(rows[0], str):
        return sum(len(text.encode()) + _BYTES_FOR_EACH_TEXT for text in rows)
    return np.asarray(rows).nbytes


def _lengthen(file: IO[bytes], nbytes: int) -> None:
    end = file.seek(0, os.SEEK_END)
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), end, nbytes)
    else:
        file.write(bytes(nbytes))
        file.flush()
