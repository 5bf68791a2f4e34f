"""Dealing agrees with `split_by_shard`, whatever the sizes and the number of shards."""

import numpy as np
import pytest

from sparseloom.store.protocol.sharding import Deal, split_by_shard


@pytest.mark.parametrize("shards", [1, 2, 3, 100])
def test_each_shard_gets_its_ids_and_rows_in_order_and_gives_the_rows_back(shards):
    random = np.random.default_rng(0)
    ids = [random.integers(-(2**63), 2**63 - 1, n) for n in (0, 1, 55, 56, 57, 0, 112, 1000)]
    rows = [random.random((len(own), n + 1), np.float32) for n, own in enumerate(ids)]
    deal, places = Deal(ids, rows, shards), [split_by_shard(own, shards) for own in ids]
    dealt = deal.ids_and_rows()
    for shard, pair in enumerate(dealt):
        for found, arrays in zip(pair, (ids, rows), strict=True):
            parts = [own[where[shard]] for own, where in zip(arrays, places, strict=True)]
            assert found.tobytes() == b"".join(part.tobytes() for part in parts)
        assert deal.counts[shard] == list(map(len, parts))
        assert deal.ids()[shard].tobytes() == pair[0].tobytes()
    collected = list(map(np.zeros_like, rows))
    Deal(ids, collected, shards).collect([own.view(np.float32) for _, own in dealt])
    assert all(map(np.array_equal, collected, rows))
