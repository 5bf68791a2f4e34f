"""The request by which a client has a shard read rows from disk ahead of their use."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from ...core.errors import InvalidArgumentError
from ...core.native.arrays import Words
from ..protocol.exchange import Exchange, Message, Shard
from ..protocol.messages import Count, Request, array_in, frame, parse
from ..protocol.sharding import split_by_shard
from ..threads import in_background
from .fetching import HasStorage, prefetch


class _Prefetch(msgspec.Struct):
    uids: list[str]
    counts: list[Count]


def ask_to_prefetch(wanted: Sequence[tuple[Any, Words]]) -> None:
    """With one request to each shard. Returns once the rows are in memory."""
    parts: dict[Shard, list[tuple[str, Words]]] = {}
    for table, ids in wanted:
        for shard, own in zip(table.shards, split_by_shard(ids, len(table.shards)), strict=True):
            parts.setdefault(shard, []).append((table.uid, ids[own]))
    messages: list[tuple[Shard, Message]] = []
    for shard, pairs in parts.items():
        uids, lists = zip(*pairs, strict=True)
        fields = {"uids": list(uids), "counts": list(map(len, lists))}
        messages.append((shard, ("prefetch", fields, [frame(np.concatenate(lists))])))
    Exchange(messages).replies()


def prefetch_handlers(
    find: Callable[[str], HasStorage], *, in_thread: bool = False
) -> dict[str, Callable[[Request], None]]:
    """`in_thread` keeps a server's other requests from waiting for the disk."""

    def handle(request: Request) -> None:
        asked = parse(request, _Prefetch)
        if len(asked.uids) != len(asked.counts) or not asked.uids:
            raise InvalidArgumentError("a prefetch needs tables, and a count of ids for each")
        ids = array_in(request.frames, 0, np.int64, sum(asked.counts)).copy()
        lists = np.split(ids, np.cumsum(asked.counts)[:-1])
        work = functools.partial(
            _answer, request, [*zip(map(find, asked.uids), lists, strict=True)]
        )
        in_background(work) if in_thread else work()

    return {"prefetch": handle}


def _answer(request: Request, wanted: Sequence[tuple[HasStorage, Words]]) -> None:
    try:
        prefetch(wanted)
    except Exception as error:
        request.fail(error)
    else:
        request.reply()
