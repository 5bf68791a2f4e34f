"""From a graph file to a program of this process."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...comm.job import current_job
from ...core.errors import GraphFileError, InvalidArgumentError, MissingRuleError
from ...core.older_names import in_order
from ...core.op_def import OpDef
from ...core.trait import trait_of
from ...ops.aten.op import Aten
from ...store.handles import TableReference
from ..ir import Node, Program, Value, effects_of
from ..verifier import verify
from .allowed import check_allowed
from .constants import unpack_constants
from .container import PathLike, damaged
from .schema import Contents, NodeRecord, OpRecord, read_contents
from .tables import find_tables

# What an op's own rules, or torch, raise for a field of the wrong kind.
_WRONG_FIELD = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RuntimeError)


def load_program(path: PathLike, tables: Mapping[str, Any] | None) -> Program:
    if not isinstance(tables, Mapping | None):
        raise InvalidArgumentError(f"tables is {tables!r:.100}; pass a dict from names to Tables")
    return program_from(read_contents(path), path, tables or {})


def program_from(contents: Contents, path: PathLike, tables: Mapping[str, Any]) -> Program:
    try:
        _check_job(contents.description.world_size, contents.description.rank)
        program = _program(contents, find_tables(contents.description.tables, tables))
        verify(program)
        # Last, since binding may involve the other ranks.
        return _bound(program)
    except (InvalidArgumentError, MissingRuleError) as error:
        raise GraphFileError(f"cannot load {path}: {error}") from error
    except (*_WRONG_FIELD, SyntaxError) as error:
        raise damaged(path, f"an op or a constant is invalid ({error!r:.200})") from error


def _check_job(size: int | None, rank: int | None) -> None:
    if size is None:
        return
    job = current_job()
    if size != job.size:
        raise GraphFileError(
            f"it is for a job of world size {size}, but this one has {job.size}; "
            "load it after init() in a job of that size, or trace the function again"
        )
    if rank not in (None, job.rank):
        raise GraphFileError(
            f"it belongs to rank {rank}, but this is rank {job.rank}; save a file for each rank"
        )


def _program(contents: Contents, tables: Mapping[str, TableReference]) -> Program:
    description = contents.description
    ops = [_op(record, tables) for record in description.ops]
    nodes = tuple(_node(record, ops, contents) for record in description.nodes)
    fixed = [record.value for record in description.constants if record.fixed]
    return Program(
        inputs=contents.pick(description.inputs),
        constants=unpack_constants(contents),
        fixed=frozenset(contents.pick(fixed)),
        nodes=nodes,
        outputs=contents.pick(description.outputs),
        uses_rank=description.uses_rank,
    )


def _with_tables(item: object, tables: Mapping[str, TableReference]) -> object:
    if isinstance(item, list):
        return [_with_tables(each, tables) for each in item]
    return tables[item["table"]] if isinstance(item, dict) and "table" in item else item


def _op(record: OpRecord, tables: Mapping[str, TableReference]) -> OpDef:
    fields = {name: _with_tables(item, tables) for name, item in record.fields.items()}
    op = OpDef.from_dict({"op": record.op, "fields": fields})
    if isinstance(op, Aten):
        check_allowed(op)
    trait_of(op).prepared(op)  # finds a malformed argument now, not at the first call
    return op


def _node(record: NodeRecord, ops: list[OpDef], contents: Contents) -> Node:
    op, origins = ops[record.op], tuple(ops[number] for number in record.origins)

    def values(side: str) -> tuple[Value, ...]:
        given = getattr(record, side)
        return contents.pick(in_order(type(op), side, given) if isinstance(given, dict) else given)

    sides, effects = (values("inputs"), values("outputs")), effects_of(op, origins)
    return Node(op, *sides, effects, record.source, origins, values("frees"), record.disable)


def _bound(program: Program) -> Program:
    memo: dict[Any, Any] = {}

    def bound(op: OpDef) -> OpDef:
        return trait_of(op).bound(op, memo)

    nodes = (
        replace(node, op=bound(node.op), origins=tuple(map(bound, node.origins)))
        for node in program.nodes
    )
    return replace(program, nodes=tuple(nodes))
