"""How the ranks of a job come to share their modules' tables, and change them together."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict

from ...comm.job import current_job, joined_job
from ...core.errors import InvalidArgumentError
from ...store.client.remote_catalog import RemoteCatalog
from ...store.client.remote_table import RemoteTable
from ...store.commit.pending import settle_steps
from ...store.transfer.loader import copy_table
from ..table import Table
from .agreement import gather_values, on_first_rank, require_same
from .job_store import job_catalog


def is_shared(table: Table) -> bool:
    job = joined_job()
    return job is not None and job.size > 1 and table._handle.backend.is_served


def settle_tables(tables: Iterable[Table]) -> None:
    """Raise a failed step's error now, on every rank, before only one of them meets it."""
    settle_steps({table._handle.uid for table in tables})


def change_together(tables: list[Table], action: Callable[[], None]) -> None:
    """Run a change once if the tables are shared, and let every rank catch up with it."""
    settle_tables(tables)
    if not any(map(is_shared, tables)):
        action()
        return
    on_first_rank(action)
    for table in tables:
        table._handle.settled().accept_load()


def share_tables(paths: Mapping[Table, str]) -> None:
    """Move private tables into the job's store, paired by path. Rank 0's seed and rows hold."""
    job, catalog = current_job(), job_catalog()
    if catalog is None:
        return
    if job.size > 1:
        require_same("their tables", [_describe(path, table) for table, path in paths.items()])
    for table, path in paths.items():
        if not table._handle.is_private and not table._handle.backend.is_served and job.size > 1:
            raise InvalidArgumentError(
                f"table {table.name!r} at {path} is in an embedded store, which other ranks cannot "
                "reach; create it after init(), in current_store()"
            )
    private = {table: path for table, path in paths.items() if table._handle.is_private}
    if not private:
        return
    copies: list[RemoteTable] = []
    for table in private:
        catalog.allow_folder(table._handle.backend.read_options())

    def upload() -> list[str]:
        copies.extend(copy_to(catalog, path, table) for table, path in private.items())
        return [copy.uid for copy in copies]

    uids = on_first_rank(upload)
    for table, copy in zip(private, copies or map(catalog.hold, uids), strict=True):
        table._handle.move_to(copy)
    if job.size > 1:
        gather_values(None)  # rank 0 may let go only when all hold them


def _describe(path: str, table: Table) -> str:
    backend = table._handle.backend
    if backend.is_served:
        return f"the shared table {backend.uid!r} at {path}"
    options = {**asdict(backend.read_options()), "optimizer": backend.optimizer.name}
    del options["seed"]
    return f"{options} at {path}" if table._handle.is_private else f"table {table.name!r} at {path}"


def copy_to(catalog: RemoteCatalog, path: str, table: Table) -> RemoteTable:
    source = table._handle.settled()
    name = "".join(letter for letter in path.lstrip("@") if letter.isprintable())[-200:]
    copy = catalog.create_held(name or "table", source.read_options(), source.optimizer)
    copy_table(source, copy, as_new=True)
    return copy
