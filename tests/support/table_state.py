"""Embedded tables without torch, and everything about one that a failed call must leave alone."""

import numpy as np

from sparseloom.store.embedded import EmbeddedTable
from sparseloom.store.local.journal import are_changes_known
from sparseloom.store.local.usage import FrozenCounter
from sparseloom.store.options import parse_options


def new_table(dim=2, name="table", **options):
    return EmbeddedTable(name, *parse_options(dim, seed=1, **options))


def touch(table, ids):
    ids = np.asarray(ids, np.int64)
    table.update(ids, np.ones((len(ids), table.dim), np.float32))


def state_of(table, with_admission=True):
    sightings = with_admission and table.retention.admission
    arrays = [
        *table.items(),
        *table.optimizer_state()[:2],
        *table.usage()[:2],
        *(FrozenCounter(sightings).since(None, table.storage.steps) if sightings else ()),
    ]
    counters = table.storage.steps, table.optimizer_steps, table.retention.has_counts
    return [*counters, table.storage.has_usage, *(array.tobytes() for array in arrays)]


def erased_since(table, mark):
    """What a delta would be told, or None if the next copy must be a full one."""
    now, erasures = table.storage.mark(), table.storage.journal.erasures()
    if not are_changes_known(mark, now, erasures.oldest):
        return None
    return sorted(erasures.since(mark).tolist())
