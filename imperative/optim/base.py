"""The base of the sparse optimizers: tables behind `torch.optim.Optimizer`'s interface."""

import copy
import itertools
import operator
import secrets
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch.distributed.algorithms.join import Joinable, JoinHook

from ...comm.job import current_job, torch_ranks
from ...core.checks import check_float
from ...core.dispatch import apply
from ...core.errors import CommitError, InvalidArgumentError, PeerLostError
from ...core.op_def import ObjectReference
from ...core.torch_private.training import LeanOptimizer
from ...ops.optim.sparse_step import ApplyGradients, AwaitGradients, DiscardGradients, job_stepper
from ...ops.table.contents import TableLoadState, TableState, check_state
from ...store.commit.stepper import Stepper
from ...store.kernels.optimizers import OPTIMIZERS
from ...store.options import OptimizerSettings, settings_of
from ..distributed.agreement import gather_values, require_same
from ..distributed.membership import job_of_all_ranks
from ..distributed.shared_tables import change_together, share_tables
from ..gradients import together
from ..gradients.anchors import StandIn
from ..gradients.callers import joinables_around
from ..gradients.overflow import OverflowCheck
from ..nn.table_module import Use, tables_in
from ..table import Table
from ..tracing.context import current_capture
from .state_matching import (
    NAMES,
    NO_PATH,
    SEEDS,
    ParamGroup,
    match_groups,
    match_names,
    match_tables,
    saved_names,
)

Source: TypeAlias = torch.nn.Module | Table
Sources: TypeAlias = Source | Iterable[Source] | Iterable[dict[str, Any]]

_STATE_KEYS = ("ids", "values", "steps")
_maximizes = operator.itemgetter("maximize")


class _AddedTable(NamedTuple):
    table: Table
    use: Use
    settings: OptimizerSettings


class JoinableOptimizer(Joinable):
    """For torch's `Join`: a rank that has run out of data goes on with the others' steps."""

    def _sparse_members(self) -> list["SparseOptimizer"]:
        raise NotImplementedError

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """Return the hook that `Join` asks for.

        Args:
            **kwargs: Those of `Join`. With `divide_by_initial_world_size=False`, gradients are
                averaged over the ranks that still have data.

        Returns:
            The hook.
        """
        listed = joinables_around(sys._getframe(1))
        if listed and listed[0] is self and any(isinstance(e, torch.nn.Module) for e in listed):
            raise InvalidArgumentError(
                "list the model before its optimizer: Join([model, optimizer])"
            )
        by_all = kwargs.get("divide_by_initial_world_size", True)
        return together.AnsweringHook(self, self._sparse_members(), by_all)

    @property
    def join_device(self) -> torch.device:
        """Where `Join` keeps its counter, if this optimizer is the first in its list."""
        is_on_host = "gloo" in torch.distributed.get_backend()
        return torch.device("cpu" if is_on_host else "cuda")

    @property
    def join_process_group(self) -> Any:
        """torch's default process group."""
        return torch.distributed.group.WORLD


class SparseOptimizer(LeanOptimizer, JoinableOptimizer):
    """Trains the tables found in a module, a list of modules, or groups as in torch.

    Backward only records gradients; `step()` applies them and uses them up.
    """

    _kind: ClassVar[str]
    _last_rates: tuple[list[float], Any] = [], None  # and their tensor
    # Made outside a job, so that a process group made later would have a copy on each rank.
    _may_be_private = True
    _is_copy_in_job = False

    def __init__(
        self,
        module: Sources,
        own_options: ParamGroup,
        weight_decay: float,
        maximize: bool,
        reset_state: bool,
        average: bool,
        synchronous: bool,
    ) -> None:
        Joinable.__init__(self)
        self._averages = bool(average)
        self._tables: list[list[Table]] = []
        self._names: dict[Table, str] = {}
        self._overflow = OverflowCheck()
        self._reset_state = reset_state
        self._unconfigured: list[_AddedTable] | None = []
        sources = _as_list(module)
        groups = sources if sources and isinstance(sources[0], dict) else [{"params": sources}]
        super().__init__(
            groups, {**own_options, "weight_decay": weight_decay, "maximize": maximize}
        )
        # Only now that every group has been accepted may a table change.
        waiting, self._unconfigured = self._unconfigured, None
        self._may_be_private = job_of_all_ranks().size == 1
        self._use_stepper(_new_stepper(bool(average), bool(synchronous)))
        if current_job().size > 1 and not synchronous:
            self._overflow.listen_to_averaging()
        self._take_on(waiting)

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Add tables with settings of their own.

        Args:
            param_group: Such as `{"params": module, "lr": 0.1}`.

        Raises:
            InvalidArgumentError: It has no table, or one that another group has.
        """
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise InvalidArgumentError(
                f"a group is a dict like {{'params': module, 'lr': 0.1}}, got {param_group!r:.100}"
            )
        sources = _as_list(param_group["params"])
        tables = _find_tables(sources)
        for table in tables.keys() & self._all_tables():
            raise InvalidArgumentError(f"table {table.name!r} is in two groups; keep it in one")
        settings = settings_of(self._kind, {**self.defaults, **param_group})
        waiting = [_AddedTable(table, use, settings) for table, use in tables.items()]
        if self._unconfigured is None:
            self._take_on(waiting)
        else:
            self._unconfigured += waiting
        super().add_param_group({**param_group, "params": list(map(self._stand_in, tables))})
        self._names |= {table: use.path for table, use in tables.items()}
        is_one_model = not self._tables and len(sources) == 1
        if not (is_one_model and all(use.has_path for use in tables.values())):
            for table, name in self._names.items():
                self._names[table] = NO_PATH + name.removeprefix(NO_PATH)
        self._tables.append(list(tables))
        if self._unconfigured is None:
            self._share_groups()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients recorded since the last step.

        Args:
            set_to_none: Accepted as in torch; it makes no difference.
        """
        apply(self._discard)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every table that has a recorded gradient: all of them, or on an error none.

        With tables on servers it returns at once. This thread's next use of the tables, or
        `wait()`, waits for the step and raises its error. In a job every rank calls it, with or
        without gradients.

        Args:
            closure: Computes the loss and its gradients first.

        Returns:
            The closure's result.

        Raises:
            CommitError: A gradient is NaN or infinite, or on servers an earlier step failed.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # `GradScaler` sets `found_inf` and `grad_scale` around its call.
        if hasattr(self, "found_inf"):
            self._scaled_step(self.found_inf)
        else:
            self._step(False)
        return loss

    def _scaled_step(self, found_inf: torch.Tensor | None) -> None:
        try:
            skip = bool(found_inf) or self._overflow.must_skip()
            self._step(skip)
            # One rank's overflow skips the step for all, so the step's outcome tells the others.
            is_shared = self._stepper.is_synchronous
            self._overflow.end_step(skip or (is_shared and self._stepper.was_skipped()))
        except BaseException:
            # The scaler would leave them, and multiply this scale into its next one.
            del self.found_inf  # type: ignore[attr-defined]
            vars(self).pop("grad_scale", None)
            raise

    def _step(self, skip: bool) -> None:
        is_compiling = torch.compiler.is_compiling()
        if not is_compiling:
            self._prepare_step()
        if capture := current_capture():
            capture.begin_step(self)
            capture.watch_value(lambda: [group["maximize"] for group in self.param_groups])
            inputs = [capture.read_on_each_call(self._rates)]
        elif is_compiling:  # torch 2.11 cannot compile the assignment below
            inputs = [torch.tensor(self._rates(), dtype=torch.float64, device="cpu")]
        else:
            if (rates := self._rates()) != self._last_rates[0]:
                self._last_rates = rates, torch.from_numpy(np.array(rates, np.float64))
            inputs = [self._last_rates[1]]
        scale = getattr(self, "grad_scale", None)
        if scale is not None or any(map(_maximizes, self.param_groups)):
            factors: list[float] = []
            for group, tables in zip(self.param_groups, self._tables, strict=True):
                factor = (-1 if group["maximize"] else 1) / (1 if scale is None else float(scale))
                factors += [factor] * len(tables)
            inputs.append(torch.tensor(factors, dtype=torch.float32, device="cpu"))
        apply(self._steps[skip], *inputs)

    def _prepare_step(self) -> None:
        if self._may_be_private and torch_ranks() > 1:
            self._refuse_private_tables()
        if self._stepper.session is not None:
            together.announce(self._all_tables(), "step", self._session, self._rates())

    def _refuse_private_tables(self) -> None:
        if names := [table.name for table in self._all_tables() if not table._handle.is_served]:
            message = (
                f"each of the {torch_ranks()} ranks would train its own copy of the tables "
                f"{names!r:.200}, since this optimizer is a copy, or was made before torch's "
                "process group. Make it on every rank, after init_process_group"
            )
            if not self._is_copy_in_job:
                raise InvalidArgumentError(message)
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        self._may_be_private = False

    @property
    def _session(self) -> str | None:
        return self._stepper.session

    def _sparse_members(self) -> list["SparseOptimizer"]:
        return [self]

    def _step_without_data(self, rates: list[float]) -> None:
        apply(self._discard)
        apply(self._steps[False], torch.tensor(rates, dtype=torch.float64, device="cpu"))
        try:
            self.wait()
        except CommitError as error:  # the ranks with data hear of it too, and may go on
            if isinstance(error, PeerLostError):
                raise

    def _average_over(self, ranks: int) -> None:
        self._stepper.divisor = float(ranks if self._averages else 1)
        for table in self._all_tables():
            self._stepper.take_on(table._handle)

    def wait(self) -> None:
        """Return when the last step is visible everywhere.

        Raises:
            CommitError: That step failed. The message says whether it was applied.
        """
        apply(AwaitGradients(self._discard.tables))

    def state_dict(self) -> dict[str, Any]:
        """Return the settings, the tables' names and each one's `ids`, `values` and `steps`."""
        saved = self._with_names(super().state_dict())
        saved["optimizer"] = self._kind
        for group, tables in zip(saved["param_groups"], self._tables, strict=True):
            group[SEEDS] = [table.seed for table in tables]
        saved["state"] = {
            number: dict(zip(_STATE_KEYS, apply(TableState(table._reference)), strict=True))
            for number, table in enumerate(self._all_tables())
            if table._handle.settled().optimizer.name == self._kind
        }
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what `state_dict()` gave, before or after the model's own state dict.

        Tables are matched by their paths in the model. Those that only one side has are left out,
        with a warning.

        Args:
            state_dict: From an optimizer of the same kind.

        Raises:
            InvalidArgumentError: It is of another kind, or does not fit the tables.
        """
        if (kind := state_dict.get("optimizer")) != self._kind:
            raise InvalidArgumentError(
                f"the state dict is of the sparse optimizer {kind!r}, "
                f"and this one is {self._kind!r}"
            )
        saved = state_dict["param_groups"]
        states = {}
        for place, number in enumerate(number for group in saved for number in group["params"]):
            if number in state_dict["state"]:
                states[place] = [state_dict["state"][number][key] for key in _STATE_KEYS]
                check_state(*states[place])
        aligned = [len(group["params"]) for group in saved] == list(map(len, self._tables))
        ids = {place: state[0] for place, state in states.items()}
        places = match_tables(saved, ids, self._names, aligned)
        groups, loads = self._groups_from(saved, places), []
        for group, tables in zip(groups, self._tables, strict=True):
            settings = settings_of(self._kind, group)
            for table in tables:
                if state := states.get(places.get(table, -1)):
                    check_state(state[0], state[1], state[2], settings.state_width(table.dim))
                    loads.append((table, settings, state))
        self._configure([(table, settings) for table, settings, _ in loads])

        def load() -> None:
            for table, _, state in loads:
                apply(TableLoadState(table._reference), *state)

        change_together([table for table, _, _ in loads], load)
        # torch would cast the ids to the dtype of the parameters.
        super().load_state_dict({"state": {}, "param_groups": groups})

    def _settings_dict(self) -> dict[str, Any]:
        """`state_dict()` without the rows' state, which a checkpoint saves with the rows."""
        return {"param_groups": self._with_names(super().state_dict())["param_groups"]}

    def _with_names(self, saved: dict[str, Any]) -> dict[str, Any]:
        for group, tables in zip(saved["param_groups"], self._tables, strict=True):
            group[NAMES] = [self._names[table] for table in tables]
        return saved

    def _load_settings(self, settings: dict[str, Any]) -> None:
        """The groups have the right sizes."""
        saved, tables = settings["param_groups"], list(self._all_tables())
        found = match_names(saved_names(saved), list(self._names.values()))
        is_whole = len(found) == len(tables)
        places = {table: found[n] if is_whole else n for n, table in enumerate(tables)}
        groups = self._groups_from(saved, places)
        for group in groups:
            settings_of(self._kind, group)
        super().load_state_dict({"state": {}, "param_groups": groups})

    def _groups_from(
        self, saved: list[ParamGroup], places: Mapping[Table, int]
    ) -> list[ParamGroup]:
        keys = ["lr", "maximize", *OPTIMIZERS[self._kind].options]
        return match_groups(saved, zip(self.param_groups, self._tables, strict=True), places, keys)

    def __copy__(self) -> Self:
        """It has the same tables, and so must keep this one's place among the ranks."""
        clone = type(self).__new__(type(self))
        clone.__setstate__(self.__getstate__())
        clone._use_stepper(self._stepper)
        clone._averages, clone._may_be_private = self._averages, self._may_be_private
        return clone

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """It has private tables, which in a job may be what the copy is made for."""
        clone = memo[id(self)] = type(self).__new__(type(self))
        clone.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        clone._is_copy_in_job = torch_ranks() > 1
        return clone

    def __getstate__(self) -> dict[str, Any]:
        own = {
            "_tables": self._tables,
            "_names": [self._names[table] for table in self._all_tables()],
            "_reset_state": self._reset_state,
            "_stepped": {each for each in self._names if each._handle in self._stepper.stepped},
        }
        return {**super().__getstate__(), **own, "_unconfigured": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_tables" not in state:  # torch's `load_state_dict` comes here too
            return self._share_groups()
        self._use_stepper(Stepper())  # a pickle or a deep copy has private tables
        self._stepper.stepped = {table._handle for table in vars(self).pop("_stepped")}
        names = state.get("_names", itertools.repeat(""))
        self._names = dict(zip(self._all_tables(), names, strict=False))
        self._overflow, self._averages = OverflowCheck(), True
        Joinable.__init__(self)
        for group, tables in zip(self.param_groups, self._tables, strict=True):
            group["params"] = list(map(self._stand_in, tables))

    def _all_tables(self) -> Iterator[Table]:
        return itertools.chain.from_iterable(self._tables)

    def _stand_in(self, table: Table) -> torch.Tensor:
        table._handle.unclaimed_passes = None
        return StandIn.of(self._overflow.link_to(table))

    def _take_on(self, added: list[_AddedTable]) -> None:
        share_tables({table: use.path for table, use, _ in added})
        for table, _, _ in added:
            self._stepper.take_on(table._handle)
            together.withdraw(table)
        # A frozen table keeps another optimizer's state until it is really trained.
        trained = [each for each in added if each.use.is_trained or self._reset_state]
        self._configure([(table, settings) for table, _, settings in trained])

    def _configure(self, tables: list[tuple[Table, OptimizerSettings]]) -> None:
        def configure() -> None:
            if not self._reset_state:
                for table, _ in tables:
                    table._handle.settled().check_configurable(self._kind)
            for table, settings in tables:
                table._handle.settled().configure(settings, self._reset_state)

        change_together([table for table, _ in tables], configure)

    def _use_stepper(self, stepper: Stepper) -> None:
        self._stepper, self._stepper_reference = stepper, ObjectReference(stepper)
        stepper.kind, stepper.may_reset_state = self._kind, self._reset_state
        self._share_groups()

    def _share_groups(self) -> None:
        """The stepper reads the groups themselves, so it sees what a scheduler has changed."""
        self._stepper.handles = [[table._handle for table in tables] for tables in self._tables]
        self._stepper.groups = self.param_groups
        references = tuple([table._reference for table in self._all_tables()])
        self._discard = DiscardGradients(references)
        # Without a skip, and with one.
        self._steps = [
            ApplyGradients(references, self._stepper_reference, s) for s in (False, True)
        ]

    def _rates(self) -> list[float]:
        self._stepper.groups = self.param_groups  # which a user may have replaced
        rates: list[float] = []
        for group, tables in zip(self.param_groups, self._tables, strict=True):
            rates += [check_float("lr", group["lr"])] * len(tables)
        return rates


def _as_list(sources: Any) -> list[Any]:
    single = isinstance(sources, (torch.nn.Module, Table, dict, torch.Tensor))
    return [sources] if single or not isinstance(sources, Iterable) else list(sources)


def _find_tables(sources: list[Any]) -> dict[Table, Use]:
    found: dict[Table, Use] = {}
    for source in sources:
        tables = (
            {source: Use(source.name, True, False)}
            if isinstance(source, Table)
            else tables_in(source)
        )
        for table, use in tables.items():
            if table not in found or use.is_trained:
                found[table] = use
    if not found:
        raise InvalidArgumentError(
            "found no table to train; pass a module that holds a sparseloom Embedding, "
            "EmbeddingBag or EmbeddingCollection"
        )
    return found


def _new_stepper(average: bool, synchronous: bool) -> Stepper:
    if current_job().member is not None:
        require_same("their optimizer", [f"average={average}", f"synchronous={synchronous}"])
    return job_stepper(average, synchronous, lambda: gather_values(secrets.token_hex(6))[0])
