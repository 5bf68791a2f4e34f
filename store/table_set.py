"""The tables that one op names, with all that its calls need to know about them."""

from collections.abc import Sequence

from ..core.process.locks import LockSet, cached_attribute
from .arrivals import arriving, take_in
from .backend import StepPlan
from .bags import sharing_of
from .commit.pending import sent, settle_steps
from .gradients import Gradients
from .handles import TableHandle
from .local.updates import UpdatePlan
from .lookups import Readers
from .remembered import Remembered

_MOST_PARTS = 1024


class Route:
    """Who applies a step of these tables. A place is that of a table's rate."""

    def __init__(self, handles: Sequence[TableHandle]) -> None:
        plan, places = StepPlan(), {handle.buffer: n for n, handle in enumerate(handles)}
        for handle in dict.fromkeys(handles):
            handle.backend.add_to_step(plan, handle.buffer)
        gradients = [gradient for _, gradient in plan.local]
        self.local = UpdatePlan([table for table, _ in plan.local], gradients)
        # None if that is all of them, in order.
        is_all = len(gradients) == len(handles)
        self.local_places = None if is_all else [places[gradient] for gradient in gradients]
        self.served = {
            cluster: [(table, gradient, places[gradient]) for table, gradient in own]
            for cluster, own in plan.served.items()
        }


class TableSet:
    """`handles` has one for each feature, so a table may come several times."""

    def __init__(self, handles: Sequence[TableHandle]) -> None:
        self.handles, self.distinct = handles, sharing_of(handles).distinct(handles)
        self.dims = {handle.dim for handle in self.distinct}
        # These guard the gradients.
        self.locks = LockSet(self.distinct)
        self._readers: Remembered[Readers] = Remembered()
        self._parts: dict[tuple[int, ...], TableSet] = {}
        self._route: Remembered[Route] = Remembered()

    @property
    def gradients(self) -> Gradients:
        if arriving:
            self.take_in_gradients()
        return self._gradients

    def take_in_gradients(self) -> None:
        """Waits for those that are on their way from a GPU."""
        with self.locks.held():
            take_in(self.distinct)

    @cached_attribute
    def _gradients(self) -> Gradients:
        """On first use, since it loads a kernel, which inferring an op's outputs must not do."""
        return Gradients([handle.buffer for handle in self.handles])

    def part(self, features: Sequence[int]) -> "TableSet":
        key = tuple(features)
        if (found := self._parts.get(key)) is None:
            if len(self._parts) >= _MOST_PARTS:
                self._parts.clear()
            found = self._parts[key] = TableSet([self.handles[n] for n in key])
        return found

    def settle(self) -> None:
        """Wait for the steps that this process has sent to them."""
        if sent:
            settle_steps({handle.uid for handle in self.distinct})

    def readers(self) -> Readers:
        self.settle()
        return self._readers.get(self._new_readers)

    def present_readers(self) -> Readers:
        """Without waiting for steps, for a caller that will check what they change."""
        return self._readers.get(self._new_readers)

    def route(self) -> Route:
        return self._route.get(lambda: Route(self.handles))

    def _new_readers(self) -> Readers:
        return Readers([handle.backend for handle in self.handles])
