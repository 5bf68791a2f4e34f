"""The kind of table whose rows are on servers."""

import copy
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...comm.rpc.wire import Fields
from ...core.errors import InvalidArgumentError
from ...core.native.arrays import Floats, Words
from ...core.process.locks import fork_safe_lock
from ..backend import StepPlan, TableBackend
from ..contents import OptimizerState, check_counts, check_rows, refuse_other_state, with_hit_rate
from ..gradients import GradientBuffer, merged
from ..kernels.layout import COUNTERS
from ..lookups import ReadableView
from ..options import OptimizerSettings, TableOptions, check_shrink, flat_options, parse_options
from ..protocol.exchange import Exchange, Message, Shard, ask, ask_all
from ..protocol.messages import Reply, array_in, frame
from ..protocol.sharding import Places, split_by_shard
from ..remembered import forget_all
from .cluster import Cluster
from .mapped_reads import MappedShard, MappedView

_PIECE_BYTES = 32 << 20
# A scan's position is a shard's number above these bits, and a row's in them.
_ROW_BITS = 32


class RemoteTable(TableBackend):
    is_served = True

    def __init__(self, cluster: Cluster, descriptions: Sequence[Fields]) -> None:
        """Takes what each shard says about the table."""
        for number, description in enumerate(descriptions):
            cluster.check_placement(number, description["placement"])
        first = descriptions[0]
        self.source = self._cluster = cluster
        self.shards = tuple(cluster.shards)
        self.uid = first["uid"]
        self.name = first["name"]
        options, self.optimizer = parse_options(**first["options"])
        self.dim, self.cache_rows, self.is_counted = options.dim, options.cache_rows, options.count
        self.lock = fork_safe_lock()
        # Each shard's epoch when this process last read from it. It refuses writes from before.
        self.epochs: list[int] = [each["epoch"] for each in descriptions]
        self.mapped = {
            number: MappedShard(shard, self.uid, functools.partial(self.epochs.__setitem__, number))
            for number, shard in enumerate(cluster.shards)
            if shard.is_mapped and not options.disk
        }
        self.is_tiered = bool(options.disk)
        self.is_on_this_host = all(shard.is_mapped for shard in cluster.shards)

    def read_options(self) -> TableOptions:
        return parse_options(**self.describe()[0]["options"])[0]

    def describe(self) -> list[Fields]:
        """Ask every shard, and learn of another client's change of optimizer."""
        self._cluster.send_deferred()
        descriptions = ask_all(self.shards, "describe", {"uid": self.uid})
        optimizer = parse_options(**descriptions[0]["options"])[1]
        if optimizer != self.optimizer:
            self._note_optimizer(optimizer)
        return descriptions

    def require_writable(self) -> None:
        self._cluster.require_writable()

    def release(self) -> None:
        """The table stays on its servers."""

    def seen_epochs(self) -> Sequence[int]:
        return self.epochs

    def accept_load(self) -> None:
        self.epochs[:] = [each["epoch"] for each in self.describe()]

    def readable_view(self) -> MappedView | None:
        return self.mapped[0].current_view() if self.mapped and len(self.shards) == 1 else None

    def shard_views(self) -> list[ReadableView]:
        return [shard.view() for shard in self.mapped.values() if self.is_on_this_host]

    def stats(self) -> dict[str, Any]:
        stats = [each["stats"] for each in self.describe()]
        summed = "rows", "bytes", *COUNTERS
        whole = {**stats[0], **{key: sum(each[key] for each in stats) for key in summed}}
        if self.is_tiered:
            sums = {key: sum(each["disk"][key] for each in stats) for key in whole["disk"]}
            whole["disk"] = with_hit_rate(sums)
        return whole

    def contains(self, ids: Words) -> NDArray[np.bool_]:
        found = np.empty(ids.size, np.bool_)
        places, exchange = self._scatter("contains", {}, ids.reshape(-1))
        for own, (_, frames) in zip(places, exchange.replies(), strict=True):
            found[own] = array_in(frames, 0, np.bool_)
        return found.reshape(ids.shape)

    def add_to_step(self, plan: StepPlan, gradient: GradientBuffer) -> None:
        self.require_writable()
        plan.served.setdefault(self._cluster, []).append((self, gradient))

    def update(
        self,
        ids: Words,
        gradients: Floats,
        lr: float | None = None,
        occurrences: Words | None = None,
    ) -> dict[str, float]:
        self.require_writable()
        ids, gradients = ids.reshape(-1), gradients.reshape(-1, self.dim)
        if not self.mapped or len(self.shards) > 1 or gradients.nbytes > _PIECE_BYTES:
            # Less to send, and a bad gradient is found before any shard has changed.
            with merged(ids, gradients, self.is_counted, occurrences) as gradient:
                gradient.require_finite(self.name)
                ids, gradients = gradient.ids.copy(), gradient.sums.copy()
                occurrences = copy.copy(gradient.occurrences)
        started = time.perf_counter()
        arrays = [gradients] if occurrences is None else [gradients, occurrences]
        return self._updated(self._scatter("update", {"lr": lr}, ids, *arrays)[1], started)

    def update_in_region(
        self, count: int, fill: Callable[[Words, Floats], None]
    ) -> dict[str, float] | None:
        self.require_writable()
        region = self._cluster.region
        if region is None:
            return None
        fields = {"lr": None, "uid": self.uid, "epoch": self.epochs[0]}
        with region.borrowed() as is_ours:
            sizes = [8 * count, 4 * count * self.dim]
            frames = (
                region.link.channel.frames_in_place("update", fields, sizes) if is_ours else None
            )
            if frames is None:
                return None
            # A copy that fails may still land later, in the middle of another request.
            region.is_usable = False
            fill(array_in(frames, 0, np.int64), array_in(frames, 1, np.float32, count, self.dim))
            region.is_usable, started = True, time.perf_counter()
            return self._updated(Exchange([(region, ("update", fields, frames))]), started)

    def _updated(self, exchange: Exchange, started: float) -> dict[str, float]:
        replies = [fields for fields, _ in exchange.replies()]
        ended = time.perf_counter()
        if any("epoch" in reply for reply in replies):
            self.accept_load()
            raise InvalidArgumentError(
                f"table {self.name!r} was loaded since this process last read it, so the update "
                "was refused; compute it again from the new rows"
            )
        return {
            "shm_call": ended - started,
            "slot_acquire": exchange.acquired_at - started,
            "copy_enqueue": exchange.sent_at - exchange.acquired_at,
            "wait": ended - exchange.sent_at,
            "server_queue_wait": max(reply.get("queued", 0.0) for reply in replies),
            "server_backend": max(reply["server_backend"] for reply in replies),
        }

    def put(self, ids: Words, rows: Floats, pin: bool = False, keep_state: bool = False) -> None:
        self.require_writable()
        check_rows(self.name, "rows", ids, rows, self.dim)
        fields = {"pin": pin, "keep_state": keep_state}
        self._scatter("put", fields, ids.reshape(-1), rows.reshape(-1, self.dim))[1].replies()

    def erase(self, ids: Words) -> int:
        self.require_writable()
        replies = self._scatter("erase", {}, ids.reshape(-1))[1].replies()
        return sum(fields["erased"] for fields, _ in replies)

    def record(self, ids: Words, counts: Floats) -> None:
        self.require_writable()
        check_counts(counts)
        self._scatter("record", {}, ids, counts)[1].replies()

    def shrink(self, decay: float, min_score: float | None, max_idle_steps: int | None) -> int:
        self.require_writable()
        fields = {"uid": self.uid, **check_shrink(decay, min_score, max_idle_steps)}
        return sum(reply["erased"] for reply in ask_all(self.shards, "shrink", fields))

    def scan(self, start: int, size: int) -> tuple[Words, Floats, int]:
        return self._scan(start, size, self.dim, "rows")

    def items(self) -> tuple[Words, Floats]:
        return self._sorted(self.dim, "rows")

    def replace(self, ids: Words, rows: Floats, seed: int) -> None:
        check_rows(self.name, "rows", ids, rows, self.dim)
        self._load(ids, rows, {"seed": TableOptions(self.dim, seed).seed})

    def configure(self, optimizer: OptimizerSettings, reset_state: bool = False) -> None:
        self.require_writable()
        options = flat_options(TableOptions(self.dim, 0), optimizer)
        fields = {"uid": self.uid, "options": options, "reset_state": bool(reset_state)}
        ask_all(self.shards, "configure", fields)
        self._note_optimizer(optimizer)

    def check_configurable(self, optimizer: str) -> None:
        self.require_writable()
        steps = self.describe()[0]["optimizer_steps"]
        refuse_other_state(self.name, self.optimizer.name, steps, optimizer)

    def optimizer_state(self) -> OptimizerState:
        steps, width = self.describe()[0]["optimizer_steps"], self.optimizer.state_width(self.dim)
        if width == 0:
            return OptimizerState(np.empty(0, np.int64), np.empty((0, 0), np.float32), steps)
        return OptimizerState(*self._sorted(width, "state"), steps)

    def load_optimizer_state(self, state: OptimizerState) -> None:
        self.describe()
        width = self.optimizer.state_width(self.dim)
        check_rows(self.name, "state", state.ids, state.values, width, finite=False)
        self._load(state.ids, state.values, {"steps": state.steps})

    def _note_optimizer(self, optimizer: OptimizerSettings) -> None:
        forget_all()
        self.optimizer = optimizer
        forget_all()

    def _scatter(
        self, op: str, fields: Fields, ids: Words, *rows: NDArray[Any]
    ) -> tuple[list[Places], Exchange]:
        """Send every shard its part, an empty one included."""
        places = split_by_shard(ids, len(self.shards))
        messages: list[tuple[Shard, Message]] = []
        for shard, epoch, own in zip(self.shards, self.epochs, places, strict=True):
            header = {**fields, "uid": self.uid, "epoch": epoch, "owner": shard.owner()}
            frames = [frame(ids[own]), *(frame(each[own]) for each in rows)]
            messages.append((shard, (op, header, frames)))
        return places, Exchange(messages)

    def _scan(self, start: int, size: int, width: int, part: str) -> tuple[Words, Floats, int]:
        number, row = divmod(start, 1 << _ROW_BITS)
        size = min(size, _PIECE_BYTES // (8 + 4 * width))
        for shard in self.shards[number:]:
            request = {"uid": self.uid, "start": row, "size": size, "part": part}
            reply: Reply = ask(shard, "scan", request)
            if len(ids := array_in(reply[1], 0, np.int64)):
                rows = array_in(reply[1], 1, np.float32, len(ids), width)
                return ids.copy(), rows.copy(), (number << _ROW_BITS) + reply[0]["next"]
            number, row = number + 1, 0
        return np.empty(0, np.int64), np.empty((0, width), np.float32), start

    def _sorted(self, width: int, part: str) -> tuple[Words, Floats]:
        pieces = [self._scan(0, _PIECE_BYTES, width, part)]
        while len(pieces[-1][0]):
            pieces.append(self._scan(pieces[-1][2], _PIECE_BYTES, width, part))
        ids = np.concatenate([piece[0] for piece in pieces])
        rows = np.concatenate([piece[1] for piece in pieces])
        pieces.clear()
        # An id that was erased and added again during the scan may have come twice.
        ids, first = np.unique(ids, return_index=True)
        return ids, rows[first]

    def _load(self, ids: Words, rows: Floats, how: Fields) -> None:
        self.require_writable()
        width = rows.shape[1]
        piece = _PIECE_BYTES // (8 + 4 * width)
        for start in range(0, max(len(ids), 1), piece):
            part, fields = slice(start, start + piece), {"width": width, "is_first": start == 0}
            self._scatter("stage", fields, ids[part], rows[part])[1].replies()
        replies = ask_all(self.shards, "load", {"uid": self.uid, **how})
        self.epochs[:] = [reply["epoch"] for reply in replies]
