"""`from_torchrec`: TorchRec's collections, with their inputs and outputs, on our tables.

TorchRec itself is imported only by the calls here.
"""

import itertools
import warnings
from collections import Counter
from typing import Any

import torch

from ...core.errors import InvalidArgumentError
from ...core.torch_private.training import has_call_hooks
from ..nn.embedding_dict import EmbeddingDict, Feature
from ..nn.inputs import BagTensors, bags_by_feature, has_bag_per_sample, is_keyed
from ..table import Table, private_table

_ROWS_AT_ONCE = 1 << 16
_HALVES = {torch.float16: "float16", torch.bfloat16: "bfloat16"}


class _Converted(EmbeddingDict):
    """A feature that several tables use has a result for each, named `feature@table`."""

    def __init__(
        self, configs: list[Any], weights: Any, memo: dict[Any, Any], weighted: bool | None
    ) -> None:
        """`weighted` is None for a collection that does not pool."""
        uses = Counter(itertools.chain.from_iterable(each.feature_names for each in configs))
        features, sources, firsts = {}, {}, {}
        parameters = [weights[config.name].weight for config in configs]
        for config, weight in zip(configs, parameters, strict=True):
            if weight not in memo:
                memo[weight] = _table_of(config, weight)
            mode = None if weighted is None else config.pooling.name.lower()
            padding_id = weights[config.name].padding_idx
            for source in config.feature_names:
                name = source if uses[source] == 1 else f"{source}@{config.name}"
                options: dict[str, Any] = {"mode": mode, "weighted": bool(weighted)}
                options["padding_id"] = padding_id
                features[name] = Feature(config.embedding_dim, table=memo[weight], **options)
                sources[name], firsts[config.name] = source, name
        first = parameters[0]
        super().__init__(features, device="cpu" if first.is_meta else first.device)
        self.requires_grad_(first.requires_grad)
        self._configs, self._sources, self._feature_of_table = configs, sources, firsts
        self._made = dict.fromkeys(self._tables_by_prefix(), True)

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    def _inputs(self, features: Any) -> dict[str, BagTensors]:
        found = bags_by_feature(features, list(dict.fromkeys(self._sources.values())))
        return {name: found[source] for name, source in self._sources.items()}

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """It also takes TorchRec's own keys."""
        prefixes = {table: own for own, table in self._tables_by_prefix().items()}
        for name, feature in self._feature_of_table.items():
            for holder in ("embedding_bags", "embeddings"):
                if (key := f"{prefix}{holder}.{name}.weight") in state_dict:
                    own = prefixes[self._tables[feature]]
                    state_dict[f"{prefix}{own}weight"] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class ConvertedBagCollection(_Converted):
    """In the place of TorchRec's `EmbeddingBagCollection`."""

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs

    def is_weighted(self) -> bool:
        return any(weighted for _, weighted, _ in self._settings.values())

    def forward(self, features: Any) -> Any:
        from torchrec import KeyedTensor

        pooled = self._look_up(self._inputs(features))
        dims = [table.dim for table in self._tables.values()]
        return KeyedTensor(list(pooled), dims, torch.cat(list(pooled.values()), 1).float())


class ConvertedCollection(_Converted):
    """In the place of TorchRec's `EmbeddingCollection`."""

    _need_indices = False

    def embedding_configs(self) -> list[Any]:
        return self._configs

    def embedding_dim(self) -> int:
        return int(self._configs[0].embedding_dim)

    def embedding_names_by_table(self) -> list[list[str]]:
        names = iter(self.features)
        return [list(itertools.islice(names, len(each.feature_names))) for each in self._configs]

    def need_indices(self) -> bool:
        return self._need_indices

    def forward(self, features: Any) -> dict[str, Any]:
        from torchrec import JaggedTensor

        if not is_keyed(features):
            raise InvalidArgumentError(
                f"expected a KeyedJaggedTensor, got {type(features).__name__}"
            )
        # TorchRec's gives each feature's own bags here, and ignores `inverse_indices`.
        if not has_bag_per_sample(features):
            parts = features.to_dict()
            inputs = {n: bags_by_feature(parts, [each])[each] for n, each in self._sources.items()}
        else:
            inputs = self._inputs(features)
        given = features.lengths_or_none()
        dtype = (features.offsets() if given is None else given).dtype
        return {
            name: JaggedTensor(
                rows,
                weights=inputs[name][0] if self._need_indices else None,
                lengths=inputs[name][1].diff().to(dtype),
            )
            for name, rows in self._look_up(inputs).items()
        }


def _table_of(config: Any, weight: torch.Tensor) -> Table:
    low, high = config.get_weight_init_min(), config.get_weight_init_max()
    bound, init = max(abs(low), abs(high)), config.init_fn
    is_uniform = init is None or getattr(init, "func", None) is torch.nn.init.uniform_
    if weight.is_meta and not (is_uniform and low == -high):
        warnings.warn(
            f"the rows of {config.name!r} start uniform within ±{bound:g}, and not as its config "
            "says; to keep that, make the collection on the CPU",
            RuntimeWarning,
            stacklevel=1,
        )
    dtype = _HALVES.get(weight.dtype, "float32")
    options = {"init": "uniform", "init_scale": bound, "dtype": dtype}
    return private_table(config.name, config.embedding_dim, **options)


def _copy_rows(weight: torch.Tensor, table: Table) -> None:
    for start in range(0, 0 if weight.is_meta else len(weight), _ROWS_AT_ONCE):
        rows = weight.detach()[start : start + _ROWS_AT_ONCE]
        table.put(torch.arange(start, start + len(rows), device="cpu"), rows)


def _checked_weights(collection: Any) -> dict[torch.Tensor, str]:
    """Each weight with its table's name. Raises if a conversion would lose something."""
    from torchrec import EmbeddingBagCollection, EmbeddingCollection

    pools = isinstance(collection, EmbeddingBagCollection)
    kind = EmbeddingBagCollection if pools else EmbeddingCollection
    holder = collection.embedding_bags if pools else collection.embeddings
    if type(collection).forward is not kind.forward:
        raise InvalidArgumentError(
            f"{type(collection).__name__} has a forward of its own, which would be lost; let it "
            f"hold an {kind.__name__} instead of deriving from one"
        )
    if len(collection.state_dict()) > len(holder) or any(map(has_call_hooks, collection.modules())):
        raise InvalidArgumentError(
            f"this {type(collection).__name__} has hooks, or weights beside its tables, which "
            "would be lost; move them to a module around it, or register the hooks afterwards"
        )
    if len({each.weight.requires_grad for each in holder.values()}) > 1:
        raise InvalidArgumentError(
            "a collection is frozen as a whole, and this one has frozen and trained tables; "
            "split it in two"
        )
    for name, each in holder.items():
        has_padding_row = not pools and each.padding_idx is not None and not each.weight.is_meta
        if has_padding_row and each.weight[each.padding_idx].any():
            raise InvalidArgumentError(f"the padding row of {name!r} must be zeros")
    return {each.weight: name for name, each in holder.items()}


def _refuse_ties(model: torch.nn.Module, replaced: list[Any], names: dict[Any, str]) -> None:
    inside = tuple(
        f"{p}." * bool(p) for p, e in model.named_modules(remove_duplicate=False) if e in replaced
    )
    for path, weight in model.named_parameters(remove_duplicate=False):
        if weight in names and not path.startswith(inside):
            raise InvalidArgumentError(
                f"{path!r} is tied to the table {names[weight]!r}, whose rows will be no "
                "tensor; look the items up in the collection, and rank them with table.topk"
            )


def _replacement(collection: Any, memo: dict[Any, Any]) -> torch.nn.Module:
    """Its tables are still empty."""
    from torchrec import EmbeddingBagCollection

    if isinstance(collection, EmbeddingBagCollection):
        configs, weighted = collection.embedding_bag_configs(), collection.is_weighted()
        return ConvertedBagCollection(configs, collection.embedding_bags, memo, weighted)
    new = ConvertedCollection(collection.embedding_configs(), collection.embeddings, memo, None)
    new._need_indices = collection.need_indices()
    return new


def from_torchrec(module: torch.nn.Module) -> torch.nn.Module:
    """Replace TorchRec's `EmbeddingBagCollection`s and `EmbeddingCollection`s, with their weights.

    The replacements take a `KeyedJaggedTensor` with any 64-bit ids, and give what TorchRec's gave.
    Make the optimizers afterwards. Tables on the meta device start empty.

    Args:
        module: A model that is not sharded, which is changed in place, or such a collection itself.

    Returns:
        The model, or the collection's replacement.

    Raises:
        InvalidArgumentError: It holds no such collection, or one that cannot be converted. The
            model is then unchanged.
    """
    if not isinstance(module, torch.nn.Module):
        raise InvalidArgumentError(f"from_torchrec needs a torch.nn.Module, got {module!r:.100}")
    from torchrec import EmbeddingBagCollection, EmbeddingCollection

    kinds = EmbeddingBagCollection, EmbeddingCollection
    collections = [each for each in module.modules() if isinstance(each, kinds)]
    if not collections:
        raise InvalidArgumentError(
            "found no EmbeddingBagCollection or EmbeddingCollection of TorchRec; convert the model "
            "before DistributedModelParallel or quantization, and only once"
        )
    names = {w: name for each in collections for w, name in _checked_weights(each).items()}
    _refuse_ties(module, collections, names)
    tables: dict[Any, Any] = {}
    new = {each: _replacement(each, tables).train(each.training) for each in collections}
    for weight, table in tables.items():
        _copy_rows(weight, table)
    for path, child in list(module.named_modules(remove_duplicate=False)):
        if (replacement := new.get(child)) is not None:
            if not path:
                return replacement
            module.set_submodule(path, replacement)
    return module
