"""The kNN benchmarks refuse to time an index that gives wrong results."""

import numpy as np
import pytest

pytestmark = pytest.mark.heavy


def test_the_benchmarks_notice_right_distances_with_wrong_slots():
    peers = pytest.importorskip("bench.knn_peers")
    keys = np.random.default_rng(0).standard_normal((600, 8), np.float32)
    index = peers.filled(keys)
    peers.verify(index, keys, keys[:20], 3)
    with pytest.raises(AssertionError):
        peers.verify(index, keys[::-1], keys[:20], 3)
