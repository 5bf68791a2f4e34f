"""`Graph`: an ordered list of nodes that is built by hand and called like a function."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

import torch

from ..core.dispatch import is_recording, use_interpreter
from ..core.errors import InvalidArgumentError
from ..core.process.locks import cached_attribute
from ..core.tensor_spec import Size, TensorSpec
from ..store.handles import TableReference
from .builder import GraphBuilder
from .drawing import program_to_dot
from .executor import Compiled, Runner, execute
from .file.container import PathLike
from .file.load import load_program
from .file.save import save_program
from .file.tables import table_names
from .gradient import add_gradient_nodes, is_floating
from .ir import Node, Program, Value, format_graph
from .paddle_import import add_legacy_nodes
from .passes import optimize
from .passes.liveness import remove_dead_nodes
from .verifier import verify


class Graph:
    """A program of ops.

    Inside `with Graph() as g:`, `apply` on graph values adds nodes. A tensor passed beside graph
    values becomes a constant, held by reference. Afterwards `g(*tensors)` runs every node in order
    and returns a tuple with one tensor for each output.

    Example:
        >>> users = sl.Store().create_table("users", 2, init="zeros")
        >>> with sl.Graph() as graph:
        ...     ids = graph.input(sl.TensorSpec(("batch",), torch.int64))
        ...     graph.output(users.lookup(ids))
        >>> graph(torch.tensor([7]))
        (tensor([[0., 0.]]),)
    """

    def __init__(self) -> None:
        self._builder = GraphBuilder()
        self._inputs: list[Value] = []
        self._outputs: list[Value] = []
        self._block: ExitStack | None = None
        self._finished: Program | None = None

    @classmethod
    def _from_program(cls, program: Program) -> Self:
        verify(program)
        graph = cls()
        graph._finished = program
        return graph

    @classmethod
    def from_legacy(
        cls,
        ops: Sequence[Mapping[str, Any]],
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] | None = None,
    ) -> Self:
        """Translate a PaddlePaddle-style op list.

        Args:
            ops: For each op, a dict of `type`, `inputs`, `outputs` and `attrs`.
            inputs: Maps each fed variable's name to a `TensorSpec` or an example tensor, in the
                order of the graph's arguments. It may also map a name to a `Table`.
            outputs: The variables to return. By default, those that no later op reads.

        Returns:
            The finished graph.

        Raises:
            InvalidArgumentError: An op, attribute or variable is unknown or malformed.
        """
        with cls() as graph:
            graph.output(*add_legacy_nodes(ops, inputs, outputs, graph.input))
        return graph

    @property
    def _program(self) -> Program:
        if self._finished is not None:
            return self._finished
        builder = self._builder
        parts = dict(builder.constants), frozenset[Value](), tuple(builder.nodes)
        return Program(tuple(self._inputs), *parts, tuple(self._outputs))

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The nodes, in the order in which they run."""
        return self._program.nodes

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The values that a call binds, in order."""
        return self._program.inputs

    @property
    def outputs(self) -> tuple[Value, ...]:
        """The values that a call returns, in order."""
        return self._program.outputs

    def input(self, spec: TensorSpec) -> Value:
        """Declare the next input.

        Args:
            spec: What a call must pass for it.

        Returns:
            The value to apply ops to.

        Raises:
            InvalidArgumentError: `spec` is not a `TensorSpec`, or the graph's block is not open.
        """
        self._require_open("input")
        if not isinstance(spec, TensorSpec):
            raise InvalidArgumentError(
                f"a graph input needs a TensorSpec, got {spec!r:.100}; "
                "use TensorSpec(shape, dtype) or TensorSpec.of(tensor)"
            )
        self._inputs.append(self._builder.new_value(spec))
        return self._inputs[-1]

    def output(self, *values: Value) -> None:
        """Declare the next outputs.

        Args:
            *values: Values of this graph, or tensors, which become constants.

        Raises:
            InvalidArgumentError: A value is neither, or the graph's block is not open.
        """
        self._require_open("output")
        self._outputs += [self._builder.adopt(value) for value in values]

    def __enter__(self) -> Self:
        if self._block is not None or self._finished is not None:
            raise InvalidArgumentError("this graph was entered before; build a new Graph()")
        self._block = ExitStack()
        self._block.enter_context(use_interpreter(self._builder))
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._block is not None:
            self._block.close()
        self._block = None
        if error_type is None:
            self._finished = self._program

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        """Run the graph.

        Args:
            *arguments: A tensor for each input. Values of another graph copy the nodes into that.

        Returns:
            A tuple of the outputs.

        Raises:
            InvalidArgumentError: The arguments do not fit the inputs, or the graph is unfinished.
        """
        program = self._complete_program()
        self._check_arguments(arguments)
        if is_recording() or any(isinstance(argument, Value) for argument in arguments):
            bound = {**program.constants, **dict(zip(program.inputs, arguments, strict=True))}
            return execute(program.nodes, bound, program.outputs)
        with use_interpreter(None):
            return self._run(*[argument.contiguous() for argument in arguments])

    @cached_attribute
    def _run(self) -> Runner:
        """The graph as a function that trusts its tensors to fit."""
        program = self._complete_program()
        return Compiled(program).with_constants(program.constants)

    def gradient(self) -> "Graph":
        """Build a graph that runs this one and then its backward pass, from the backward rules.

        Tables record their gradients, as in eager mode. A node that is disabled now stays so.

        Returns:
            A graph that takes the inputs and then a gradient for each floating output, and gives
            the gradient of each floating input.

        Raises:
            MissingRuleError: A node on the way has no backward rule, is random or works in place.
        """
        program = self._complete_program()
        if any(node.disable for node in program.nodes):
            with Graph() as without_disabled:
                given = without_disabled._declare_like(program)
                without_disabled.output(*execute(program.nodes, given, program.outputs))
            program = without_disabled._program
        with Graph() as graph:
            given = graph._declare_like(program)
            grads = [graph.input(value.spec) for value in program.outputs if is_floating(value)]
            graph.output(*add_gradient_nodes(program, given, grads))
        return Graph._from_program(remove_dead_nodes(graph._program))

    def optimized(self) -> "Graph":
        """Return a new graph with the same results and effects, after all optimization passes."""
        return Graph._from_program(optimize(self._complete_program()))

    def save(self, path: PathLike) -> None:
        """Write the nodes and the constants' current values, atomically. Rows are not included.

        Args:
            path: The file to create or replace.

        Raises:
            InvalidArgumentError: The file cannot be written, or a node could not be loaded again.
        """
        save_program(self._complete_program(), path)

    @classmethod
    def load(cls, path: PathLike, *, tables: Mapping[str, Any] | None = None) -> Self:
        """Read a saved graph. If it has a synchronous sparse step, all ranks load it together.

        Args:
            path: A file that `save` wrote.
            tables: `Table`s by the names in `table_names()`. Others come from the current store.

        Returns:
            The graph. Its constants do not require gradients.

        Raises:
            InvalidArgumentError: The file is missing, damaged or newer, or needs an op, a table, a
                world size or a rank that this process does not have.
        """
        return cls._from_program(load_program(path, tables))

    def table_names(self) -> dict[str, TableReference]:
        """Return the tables by the names that `save` gives them. A repeated name gets "#2"."""
        return table_names(self._program)

    def to_dot(self) -> str:
        """Return the graph in Graphviz's DOT language."""
        return program_to_dot(self._program)

    def __str__(self) -> str:
        program = self._program
        parts = program.inputs, program.constants, program.nodes, program.outputs
        return "\n".join(format_graph(*parts))

    def _declare_like(self, program: Program) -> dict[Value, Value]:
        """This graph's new value for each of the program's inputs and constants."""
        inputs = {value: self.input(value.spec) for value in program.inputs}
        constants = {value: self._builder.adopt(held) for value, held in program.constants.items()}
        return inputs | constants

    def _complete_program(self) -> Program:
        if self._finished is None:
            raise InvalidArgumentError(
                "this graph is not complete; call it after its `with` block has ended without error"
            )
        return self._finished

    def _require_open(self, method: str) -> None:
        if self._block is None:
            raise InvalidArgumentError(
                f"Graph.{method}() was called outside the graph's block; "
                "call it inside `with Graph() as g:`"
            )

    def _check_arguments(self, arguments: tuple[Any, ...]) -> None:
        if len(arguments) != len(self.inputs):
            expected = ", ".join(str(value.spec) for value in self.inputs)
            raise InvalidArgumentError(
                f"the graph takes {len(self.inputs)} inputs but got {len(arguments)}; "
                f"pass ({expected})"
            )
        sizes: dict[str, Size] = {}
        for position, (value, argument) in enumerate(zip(self.inputs, arguments, strict=True)):
            if not isinstance(argument, (torch.Tensor, Value)):
                found = f"{argument!r:.100}"
            else:
                spec = argument.spec if isinstance(argument, Value) else TensorSpec.of(argument)
                if value.spec.accepts(spec, sizes):
                    continue
                found = str(spec)
            bindings = "".join(f", {name}={size}" for name, size in sizes.items())
            raise InvalidArgumentError(
                f"input {position} of the graph is {found}; pass a tensor of {value.spec}{bindings}"
            )
