"""One version of a loaded export, and what leads from it to a later one."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch

from ....core.dispatch import chosen_interpreter
from ....core.errors import CheckpointError, InvalidArgumentError
from ....core.process.locks import cached_attribute
from ....core.tensor_spec import Size, TensorSpec
from ....graph.executor import Compiled
from ....graph.file.constants import unpack_constants
from ....graph.file.load import program_from
from ....graph.file.schema import read_contents
from ....graph.graph import Graph
from ....graph.ir import Program
from ....store.handles import TableHandle
from ...table import Table, table_for
from ..files.folder import Export
from ..files.manifest import MANIFEST_FILE, damaged
from ..files.tables import LoadedTable, prepare_deltas, read_tables
from ..nesting import assemble, take_apart


class _Tables:
    """A base's tables, which the versions of its chain share."""

    def __init__(self, export: Export, mmap: bool, verify: bool) -> None:
        entries = export.manifest.tables
        self.loaded: dict[int, LoadedTable] = read_tables(
            export, list(range(len(entries))), mmap=mmap, verify=verify or not mmap
        )
        tables = [table_for(TableHandle(each, is_private=True)) for each in self.loaded.values()]
        pairs = list(zip(entries, tables, strict=True))
        self.by_key = {entry.key: table for entry, table in pairs}
        self.by_name: Mapping[str, Table] = MappingProxyType({e.name: table for e, table in pairs})
        # A traced function that has copied the graph reads them without passing the gate.
        self.must_stay = False


class Code:
    """A graph's nodes, ready to run with any version's weights."""

    def __init__(self, program: Program) -> None:
        self.program, self.compiled = program, Compiled(program, is_serving=True)
        specs = [value.spec for value in program.inputs]
        self._is_plain = all(each.device == "cpu" and not each.is_open for each in specs)
        self._kinds = [(each.dtype, each.ndim) for each in specs]
        self._sizes: list[tuple[int, int, int]] = []
        self._ties: list[tuple[int, ...]] = []
        named: dict[Size, tuple[int, int]] = {}
        for place, spec in enumerate(specs):
            for axis, size in enumerate(spec.shape):
                if isinstance(size, int):
                    self._sizes.append((place, axis, size))
                elif size is not None and named.setdefault(size, (place, axis)) != (place, axis):
                    self._ties.append((place, axis, *named[size]))

    def surely_takes(self, tensors: Sequence[Any]) -> bool:
        """What `TensorSpec.accepts` checks, several times faster, for real tensors on the CPU."""
        if not self._is_plain or len(tensors) != len(self._kinds):
            return False
        for each, kind in zip(tensors, self._kinds, strict=False):
            if type(each) is not torch.Tensor or (each.dtype, each.ndim) != kind or not each.is_cpu:
                return False
        for place, axis, size in self._sizes:
            if tensors[place].shape[axis] != size:
                return False
        for place, axis, other, its_axis in self._ties:
            if tensors[place].shape[axis] != tensors[other].shape[its_axis]:
                return False
        return True


class Version:
    """Making one changes nothing. Its `steps` then bring the tables of `earlier` up to it."""

    def __init__(self, export: Export, earlier: "Version | None", mmap: bool, verify: bool) -> None:
        self.export, manifest = export, export.manifest
        if manifest.is_onnx:
            raise CheckpointError(
                f"{export.folder} holds an ONNX model; run {manifest.graph} in onnxruntime, or "
                "export the model without format='onnx'"
            )
        # First, since a later version soon takes its file away.
        path = str(export.folder / manifest.graph)
        contents = read_contents(path, export.read(manifest.graph))
        self._description = contents.description
        if earlier is not None and not earlier._leads_to(export):
            earlier = None
        self.tables: _Tables = earlier.tables if earlier else _Tables(export, mmap, verify)
        if earlier and earlier._description == contents.description:
            code, constants = earlier._code, unpack_constants(contents).values()
            self._use(code, dict(zip(code.program.constants, constants, strict=True)))
        else:
            program = program_from(contents, path, self.tables.by_key)
            self._use(Code(program), program.constants)
        self._check_layouts()
        self._arguments, self._result = manifest.arguments, manifest.result
        self._is_flat = manifest.arguments == {"tuple": ["tensor"] * len(self._code.program.inputs)}
        missed = manifest.deltas[len(earlier.export.manifest.deltas) :] if earlier else []
        self.steps = prepare_deltas(export, missed, self.tables.loaded)

    def _use(self, code: Code, constants: Mapping[Any, torch.Tensor]) -> None:
        self._code, self._constants = code, constants
        self._run = code.compiled.with_constants(constants)

    @cached_attribute
    def graph(self) -> Graph:
        program = dataclasses.replace(self._code.program, constants=self._constants)
        return Graph._from_program(program)

    def replace_graph(self, graph: Graph) -> None:
        self._use(Code(graph._program), graph._program.constants)
        vars(self).update(graph=graph, _description=None)

    def __call__(self, arguments: tuple[Any, ...]) -> Any:
        tensors: Sequence[Any] = arguments
        if not self._is_flat:
            tensors = [each for _, each in take_apart(self._arguments, arguments, "arguments")]
        if chosen_interpreter() is None and self._code.surely_takes(tensors):
            run, tensors = self._run, [each.contiguous() for each in tensors]
        else:
            run, tensors = self.graph, self._checked(arguments)
        if torch.is_grad_enabled():
            with torch.no_grad():
                outputs = run(*tensors)
        else:
            outputs = run(*tensors)
        return outputs[0] if self._result == "tensor" else assemble(self._result, iter(outputs))

    def _checked(self, arguments: tuple[Any, ...]) -> list[torch.Tensor]:
        tensors = dict(take_apart(self._arguments, arguments, "arguments"))
        sizes: dict[str, Size] = {}
        for (label, tensor), value in zip(tensors.items(), self._code.program.inputs, strict=True):
            if not value.spec.accepts(found := TensorSpec.of(tensor), sizes):
                raise InvalidArgumentError(f"{label} is {found}; pass a tensor of {value.spec}")
        return list(tensors.values())

    def _leads_to(self, later: Export) -> bool:
        old, new = self.export.manifest, later.manifest
        return (
            not self.tables.must_stay
            and len(new.deltas) > len(old.deltas)
            and (new.tables, new.deltas[: len(old.deltas)]) == (old.tables, old.deltas)
            and all(new.files.get(each) == old.files[each] for each in old.base_files)
        )

    def _check_layouts(self) -> None:
        manifest, program = self.export.manifest, self._code.program
        path = self.export.folder / MANIFEST_FILE
        for layout, values in (
            (manifest.arguments, program.inputs),
            (manifest.result, program.outputs),
        ):
            try:
                assemble(layout, counter := itertools.count())
            except (TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
                raise damaged(path, repr(error)) from error
            if next(counter) != len(values):
                raise damaged(path, f"its layouts do not fit {manifest.graph}")
