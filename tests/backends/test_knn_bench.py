"""The kNN benchmarks refuse to time an index that gives wrong results."""

import numpy as np
import pytest

pytestmark = pytest.mark.heavy


def test_the_benchmarks_notice_right_distances_with_wrong_slots():
    peers = pytest.importorskip("bench.knn.peers")
    keys = np.random.default_rng(0).standard_normal((600, 8), np.float32)
    index = peers.filled(keys)
    peers.verify(index, keys, keys[:20], 3)
    with pytest.raises(AssertionError):
        peers.verify(index, keys[::-1], keys[:20], 3)


def test_a_tuned_peer_reaches_its_recall_and_is_not_tuned_again(tmp_path, monkeypatch):
    peers, tuned = pytest.importorskip("bench.knn.peers"), pytest.importorskip("bench.knn.tuned")
    monkeypatch.setattr(tuned, "CACHE", tmp_path)
    keys, queries = np.split(
        np.random.default_rng(0).standard_normal((1100, 16), np.float32), [1000]
    )
    index = peers.filled(keys)
    peer = tuned.fast_scan(tuned.Task(keys, queries, lambda rows: index.search(rows, tuned.K)))
    found, true = peer.search(queries)[1], index.search(queries, tuned.K)[1]
    assert (found[:, :, None] == true[:, None]).any(axis=2).mean() == peer.recall >= 0.999
    assert tuned.fast_scan(tuned.Task(keys, queries, exact=None)).settings == peer.settings
