"""What a table is (`TableOptions`) and how it learns (`OptimizerSettings`)."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from ..core.checks import check_choice, check_float, check_folder, check_int, check_word, suggestion
from ..core.errors import InvalidArgumentError
from ..core.limits import MAX_CACHE_ROWS, MAX_DIM
from ..core.native.arrays import Packed, packed_doubles
from .kernels.initial import INITS
from .kernels.layout import DTYPES
from .kernels.optimizers import OPTIMIZERS


@dataclass(frozen=True)
class TableOptions:
    dim: int
    seed: int
    init: str = "normal"
    init_scale: float = 0.01
    dtype: str = "float32"
    admit_after: int = 1
    max_rows: int | None = None
    evict: str = "lru"
    cache_rows: int = 0
    count: bool = False
    max_norm: float | None = None
    # A folder, or True for a server's own.
    disk: str | bool | None = None
    memory_rows: int | None = None

    def __post_init__(self) -> None:
        vars(self).update(
            dim=check_int("dim", self.dim, 1, MAX_DIM),
            seed=check_word("seed", self.seed),
            init=check_choice("init", self.init, INITS),
            init_scale=check_float("init_scale", self.init_scale, below=1e37),
            dtype=check_choice("dtype", str(self.dtype).removeprefix("torch."), DTYPES),
            admit_after=check_int("admit_after", self.admit_after, 1, 2**31),
            evict=check_choice("evict", self.evict, ("lru", "lfu")),
            cache_rows=check_int("cache_rows", self.cache_rows, 0, MAX_CACHE_ROWS),
        )
        if not isinstance(self.count, bool):
            raise InvalidArgumentError(f"count must be True or False, got {self.count!r:.100}")
        if self.max_norm is not None:
            vars(self)["max_norm"] = check_float("max_norm", self.max_norm)
            if self.max_norm < 1e-30:
                raise InvalidArgumentError(f"max_norm must be above 0, got {self.max_norm!r}")
        if self.max_rows is None and self.evict != "lru":
            raise InvalidArgumentError(f"evict={self.evict!r} needs max_rows too")
        if self.max_rows is not None:
            vars(self)["max_rows"] = check_int("max_rows", self.max_rows, 1, 2**62)

        if self.disk is False:
            vars(self)["disk"] = None
        if (self.disk is None) != (self.memory_rows is None):
            raise InvalidArgumentError("disk and memory_rows go together; give both or neither")
        if self.memory_rows is not None:
            vars(self)["memory_rows"] = check_int("memory_rows", self.memory_rows, 1, 2**31 - 1)
            if self.disk is not True:
                vars(self)["disk"] = os.path.abspath(check_folder("disk", self.disk))

    def as_dict(self) -> dict[str, Any]:
        return {k: v for k, v in asdict(self).items() if v or k not in _ONLY_IF_SET}

    def in_memory(self) -> "TableOptions":
        """Without those that say where the rows lie, which no result depends on."""
        return replace(self, disk=None, memory_rows=None) if self.disk else self


# Files and messages have these only where they are set.
_ONLY_IF_SET = {"count": False, "max_norm": None, "disk": None, "memory_rows": None}
_TABLE_OPTIONS = tuple(each.name for each in fields(TableOptions))[1:]


def check_shrink(decay: object, min_score: object, max_idle_steps: object) -> dict[str, Any]:
    if check_float("decay", decay) > 1:
        raise InvalidArgumentError(f"decay must be from 0 to 1, got {decay!r}")
    idle = None if max_idle_steps is None else check_int("max_idle_steps", max_idle_steps, 0, 2**62)
    score = None if min_score is None else check_float("min_score", min_score)
    return {"decay": check_float("decay", decay), "min_score": score, "max_idle_steps": idle}


def _check_pair(name: str, pair: object, example: object) -> tuple[float, ...]:
    """Decay rates, such as Adam's `betas`."""
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise InvalidArgumentError(f"{name} must be two numbers, as in {example}, got {pair!r}")
    return tuple(check_float(f"each of {name}", rate, below=1) for rate in pair)


@dataclass(frozen=True)
class OptimizerSettings:
    """`options` is completed with the defaults. `lr` serves updates that bring no rate."""

    name: str = "sgd"
    lr: float = 0.01
    options: Mapping[str, Any] = field(default_factory=dict)
    # The options in their order, for `update_rows`.
    values: Packed = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        name = check_choice("optimizer", self.name, OPTIMIZERS)
        options = OPTIMIZERS[name].options
        for key in self.options.keys() - options.keys():
            # Suggest nothing for a name that is spelt right but belongs to another call.
            known = [*options, *_TABLE_OPTIONS, "optimizer", "padding_id"]
            hint = "" if key in known else suggestion(key, known)
            raise InvalidArgumentError(
                f"unknown option {key!r}{hint}; the optimizer {name} takes lr, {', '.join(options)}"
            )
        lr = check_float("lr", self.lr)
        values = packed_doubles()
        for key, value in {**options, **self.options}.items():
            if isinstance(options[key], tuple):
                options[key] = _check_pair(key, value, options[key])
                values.extend(options[key])
            else:
                options[key] = check_float(key, value)
                values.append(options[key])
        vars(self).update(lr=lr, options=options, values=values)

    def state_width(self, dim: int) -> int:
        """How many floats of state each row has."""
        return OPTIMIZERS[self.name].state_width(dim)


def settings_of(kind: str, group: Mapping[str, Any]) -> OptimizerSettings:
    """From one of a torch optimizer's `param_groups`."""
    return OptimizerSettings(
        kind, group["lr"], {key: group[key] for key in OPTIMIZERS[kind].options}
    )


def parse_options(
    dim: int, *, optimizer: str = "sgd", lr: float = 0.01, **options: Any
) -> tuple[TableOptions, OptimizerSettings]:
    """Sort the keywords of `create_table` into the table's and its optimizer's."""
    own = {key: options.pop(key) for key in _TABLE_OPTIONS if key in options}
    return TableOptions(dim, **own), OptimizerSettings(optimizer, lr, options)


def options_from(flat: dict[str, Any]) -> tuple[TableOptions, OptimizerSettings]:
    """For what `flat_options` gave, after it has been in a message or a file."""
    try:
        return parse_options(**flat)
    except TypeError as error:
        raise InvalidArgumentError(f"a table's options are incomplete: {error}") from error


def flat_options(options: TableOptions, optimizer: OptimizerSettings) -> dict[str, Any]:
    """What `parse_options` takes."""
    return {
        **options.as_dict(),
        "optimizer": optimizer.name,
        "lr": optimizer.lr,
        **optimizer.options,
    }


def require_same_options(name: str, found: dict[str, Any], wanted: dict[str, Any]) -> None:
    found = _ONLY_IF_SET | found
    for key, value in (_ONLY_IF_SET | wanted).items():
        if found[key] != value:
            raise InvalidArgumentError(
                f"table {name!r} exists with {key}={found[key]!r}, not {value!r}; "
                "ask for the same options, or open it with table()"
            )
