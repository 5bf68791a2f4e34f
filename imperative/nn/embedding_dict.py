"""`EmbeddingDict` and `Feature`: features with dims, poolings and bounds of their own."""

from collections.abc import Mapping
from typing import Any

import torch

from ...core.checks import check_choice, check_int, check_word
from ...core.dispatch import is_recording
from ...core.errors import InvalidArgumentError
from ...core.limits import MAX_DIM
from ...store.kernels.bags import MODES
from ...store.options import parse_options
from ..conversion import as_nested, is_nested
from ..table import Table
from .collection import FeatureModule, check_feature_names, labelled_table
from .inputs import BagTensors, with_offsets
from .table_module import Lookup


class Feature:
    """One feature's settings, for `EmbeddingDict`.

    Args:
        dim: The number of values in a row.
        table: A label, by which features of one module share a new table, or a `Table`. By default
            the label is the feature's name.
        mode: sum, mean, max or sqrtn. None does not pool.
        weighted: Multiply each row by its id's weight in the input, with `mode="sum"`. Otherwise
            weights in the input are ignored.
        padding_id: An id that reads zeros, is never updated and does not count in a bag.
        **table_options: For a new table, those of `Store.create_table`. Features that share one
            may each give some, which must not conflict.

    Raises:
        InvalidArgumentError: A setting is wrong.
    """

    def __init__(
        self,
        dim: int,
        *,
        table: str | Table | None = None,
        mode: str | None = "sum",
        weighted: bool = False,
        padding_id: int | None = None,
        **table_options: Any,
    ) -> None:
        self.dim = check_int("dim", dim, 1, MAX_DIM)
        self.mode = None if mode is None else check_choice("mode", mode, MODES)
        self.padding_id = None if padding_id is None else check_word("padding_id", padding_id)
        self.table, self.weighted, self.table_options = table, bool(weighted), table_options
        if weighted and mode != "sum":
            raise InvalidArgumentError(
                f"weights need mode='sum', as in torch; the mode is {mode!r}"
            )
        if not isinstance(table, (str, Table, type(None))):
            raise InvalidArgumentError(f"table must be a label or a Table, got {table!r:.100}")
        if isinstance(table, Table) and table.dim != dim:
            raise InvalidArgumentError(f"table {table.name!r} has dim {table.dim}, not {dim}")
        if isinstance(table, Table) and table_options:
            raise InvalidArgumentError(
                f"{', '.join(table_options)} cannot be set for a table that exists; "
                "give them to create_table()"
            )
        if table is None:
            parse_options(dim, **{**table_options, "seed": table_options.get("seed") or 0})

    def __repr__(self) -> str:
        defaults = {"table": None, "mode": "sum", "weighted": False, "padding_id": None}
        given = {name: vars(self)[name] for name in defaults if vars(self)[name] != defaults[name]}
        settings = [f"{name}={value!r}" for name, value in (given | self.table_options).items()]
        return f"Feature({', '.join([str(self.dim), *settings])})"


class EmbeddingDict(FeatureModule):
    """Looks up features of any dims and poolings in one call, with one request to each shard.

    Args:
        features: A `Feature` for each name.
        device: As for `Embedding`.

    Raises:
        InvalidArgumentError: Features that share a table differ in its dim or options.

    Example:
        >>> seen = sl.Feature(4, table="item", mode=None)
        >>> tables = sl.EmbeddingDict({"user": sl.Feature(8), "item": sl.Feature(4), "seen": seen})
        >>> found = tables({"user": [1, 2], "item": [7, 8], "seen": [[5, 6, 7], [8, 9, 9]]})
        >>> [list(each.shape) for each in found.values()]
        [[2, 8], [2, 4], [2, 3, 4]]
    """

    def __init__(self, features: Mapping[str, Feature], *, device: Any = None) -> None:
        super().__init__(device)
        if not isinstance(features, Mapping) or not all(
            isinstance(each, Feature) for each in features.values()
        ):
            raise InvalidArgumentError(
                f"features must be a dict from each name to a Feature, got {features!r:.100}"
            )
        check_feature_names(list(features))
        sources = {name: name if e.table is None else e.table for name, e in features.items()}
        tables: dict[str | Table, Table] = {}
        draws_seed = {}
        for source in dict.fromkeys(sources.values()):
            if isinstance(source, Table):
                tables[source] = source
                continue
            options = _options_of(source, {n: features[n] for n in sources if sources[n] == source})
            tables[source] = labelled_table(source, **options)
            draws_seed[tables[source]] = options.get("seed") is None
        self._settings = {n: (e.mode, e.weighted, e.padding_id) for n, e in features.items()}
        self._take_tables({name: tables[source] for name, source in sources.items()}, draws_seed)

    def forward(self, batch: Any) -> dict[str, torch.Tensor]:
        """Look up each feature.

        Args:
            batch: What `EmbeddingCollection` takes.

        Returns:
            For a pooled feature `[batch, dim]`. For an unpooled one `[*ids.shape, dim]`, or from
            ragged ids a jagged nested tensor.

        Raises:
            InvalidArgumentError: A feature or its weights are missing, or the batch sizes differ.
        """
        inputs = self._inputs(batch)
        found = self._look_up(inputs)
        # torch combines two nested tensors only if they have one tensor of offsets.
        distinct: list[torch.Tensor] = []
        for name, (mode, _, _) in self._settings.items():
            if mode is None and len(inputs[name]) > 1:
                given, own = batch[name] if isinstance(batch, Mapping) else None, inputs[name][1]
                may_compare = not (torch.compiler.is_compiling() or is_recording())
                own = own.to(found[name].device)
                equal = [each for each in distinct if may_compare and each.equal(own)]
                distinct.append(equal[0] if equal else own)
                found[name] = as_nested(
                    found[name], distinct[-1], given if is_nested(given) else None
                )
        return found

    def _look_up(self, inputs: Mapping[str, BagTensors]) -> dict[str, torch.Tensor]:
        """A ragged feature that is not pooled gives a row for each of its values."""
        lookups = []
        for name, (mode, weighted, padding_id) in self._settings.items():
            bags = inputs[name] if weighted else inputs[name][:2]
            if weighted and len(bags) < 3:
                raise InvalidArgumentError(
                    f"the feature {name!r} is weighted, and the input has no weights for it; pass "
                    "(values, offsets, weights)"
                )
            if len(bags) > 1 or (mode is not None and bags[0].ndim > 1):
                bags = with_offsets(name, bags)
            own = bags[:1] if mode is None else bags
            lookups.append(Lookup(name, mode or "sum", padding_id, own))
        return dict(zip(self._settings, self._look_up_each(lookups), strict=True))

    def extra_repr(self) -> str:
        shown = [f"{name}: {self._tables[name].dim}" for name in self.features]
        shown = shown if len(shown) <= 8 else [shown[0], "...", shown[-1]]
        return self._describe(f"{{{', '.join(shown)}}}", f"tables={len(self._tables_by_prefix())}")


def _options_of(label: str, sharers: Mapping[str, Feature]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for feature in sharers.values():
        for key, value in {"dim": feature.dim, **feature.table_options}.items():
            if options.setdefault(key, value) != value:
                raise InvalidArgumentError(
                    f"the features {list(sharers)!r:.200} share the table {label!r}, but give it "
                    f"{key}={options[key]!r} and {key}={value!r}; make them equal"
                )
    return options
