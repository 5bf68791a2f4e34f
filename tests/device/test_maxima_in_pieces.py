import torch
from helpers import assert_equal, random_offsets

import sparseloom as sl
from sparseloom.ops.support.gpu import pooling as device_pooling


def test_bags_that_span_pieces_give_the_hosts_maxima_and_winners(device, store, monkeypatch):
    monkeypatch.setattr(device_pooling, "_PIECE_FLOATS", 12)
    store.create_table("table", 4).put(torch.arange(9), -torch.rand(9, 4).round(decimals=1) - 1)
    offsets = random_offsets(30, longest=8)
    ids = torch.randint(9, (int(offsets[-1]),))
    op = sl.ops.PooledLookup(("table",), "max", 3, frozen=True)
    expected = sl.apply(op, torch.empty(0), ids, offsets)
    actual = sl.apply(op, torch.empty(0), ids.to(device), offsets.to(device))
    assert_equal([each.cpu() for each in actual], list(expected))
