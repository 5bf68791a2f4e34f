"""The `sparseloom` command: its flags, and how it fails.

Each command imports its own code when it runs, so that `--help` and a usage error need not wait
for torch, pyarrow and matplotlib.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import __version__
from ..comm.metrics import LOOPBACK, METRICS_HOST_VARIABLE, METRICS_PORT_VARIABLE
from ..core.checks import check_local
from ..core.errors import InvalidArgumentError
from ..core.logs import LEVELS, check_level, level_in_environment, logging_to_stderr
from .commands import trainer_flags
from .failures import EXPECTED_ERRORS, print_error

_SEVERAL_HOSTS = "Several hosts, as in torchrun"
# After Ctrl-C or SIGTERM, the time that the ranks of `run` get to save, as under torchrun.
_STOP_SECONDS = 30
_SNAPSHOT_SECONDS = 60

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="sparseloom")
    except EXPECTED_ERRORS as error:
        print_error(error)
        sys.exit(1)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"sparseloom {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Train and run models whose embedding tables grow as ids arrive."""


app.command()(trainer_flags.demo)
app.command()(trainer_flags.train)
app.command()(trainer_flags.predict)


@app.command()
def inspect(
    path: Annotated[
        str,
        typer.Argument(
            metavar="PATH",
            help="A graph file, or the folder or URL of a model, checkpoints or a server.",
        ),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    draw: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also draw it: .dot, or with Graphviz .svg or .png."),
    ] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Check every byte of an export.")
    ] = False,
) -> None:
    """Print a saved graph, describe an export, or describe and verify checkpoints."""
    from .commands.inspect import inspect_path

    inspect_path(path, as_json, draw and check_local("--draw", draw), verify)


def _host_option(metavar: str, text: str, **limits: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel=_SEVERAL_HOSTS, **limits)


_MetricsHost = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help="Where metrics listen. Whoever reaches it can read them.",
        show_default=LOOPBACK,
    ),
]


def _check_metrics_host(host: str | None, has_port: bool) -> None:
    # An unset shell variable must not stand for every interface.
    if host == "":
        raise typer.BadParameter("--metrics-host is empty; name an address")
    if host is not None and not has_port:
        raise typer.BadParameter("--metrics-host needs --metrics-port")


# Parsing stops at SCRIPT, so that the flags after it are the script's.
@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="The Python file of each rank.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="ARGS", help="Passed on to SCRIPT.")
    ] = None,
    ranks: Annotated[
        int, typer.Option("-n", "--nproc-per-node", min=1, metavar="N", help="Ranks on this host.")
    ] = 1,
    is_module: Annotated[
        bool, typer.Option("-m", "--module", help="SCRIPT names a module, as in python -m.")
    ] = False,
    max_restarts: Annotated[
        int, typer.Option(min=0, metavar="N", help="How often to start again after a failure.")
    ] = 0,
    metrics_port: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=65534,
            metavar="N",
            help="Prometheus metrics: this host's table server at N, the group server at N + 1.",
        ),
    ] = None,
    metrics_host: _MetricsHost = None,
    nnodes: Annotated[str, _host_option("N", "The number of hosts, or MIN:MAX.")] = "1",
    node_rank: Annotated[int, _host_option("N", "This host's number.", min=0)] = 0,
    master_addr: Annotated[str, _host_option("HOST", "The address of host 0.")] = "127.0.0.1",
    master_port: Annotated[
        int, _host_option("PORT", "A free port on host 0.", min=1, max=65535)
    ] = 29500,
    rdzv_backend: Annotated[
        str, _host_option("NAME", "static, or c10d to number the hosts as they come.")
    ] = "static",
    rdzv_endpoint: Annotated[str, _host_option("HOST:PORT", "Where the hosts meet.")] = "",
    rdzv_id: Annotated[str, _host_option("ID", "The job's name, the same on each host.")] = "none",
    local_addr: Annotated[
        str | None, _host_option("HOST", "The address at which others reach this host.")
    ] = None,
) -> None:
    """Run a script on several ranks, which join each other with sparseloom.init()."""
    if not is_module and not Path(script).exists():
        raise InvalidArgumentError(
            f"there is no script {script!r}; give the path of a Python file, or -m and a module"
        )
    _check_metrics_host(metrics_host, bool(metrics_port or os.environ.get(METRICS_PORT_VARIABLE)))
    if metrics_port is not None:
        os.environ[METRICS_PORT_VARIABLE] = str(metrics_port)
    if metrics_host is not None:
        os.environ[METRICS_HOST_VARIABLE] = metrics_host

    from ..comm.launch.launcher import run_ranks
    from ..comm.launch.rendezvous import Hosts

    hosts = Hosts(
        nnodes=nnodes,
        node_rank=node_rank,
        master_addr=master_addr,
        master_port=master_port,
        rdzv_backend=rdzv_backend,
        rdzv_endpoint=rdzv_endpoint,
        rdzv_id=rdzv_id,
        local_addr=local_addr,
    )
    program = [*(["-m"] if is_module else []), script, *(arguments or ())]
    run_ranks(program, ranks, hosts=hosts, max_restarts=max_restarts, stop_seconds=_STOP_SECONDS)


@app.command()
def serve(
    group: Annotated[
        bool, typer.Option("--group", help="Serve groups instead, where ranks find each other.")
    ] = False,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs SPARSELOOM_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="0 picks a free one.")
    ] = 0,
    data_dir: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Keep snapshots of the tables here, and start from them."),
    ] = None,
    snapshot_seconds: Annotated[
        float | None,
        typer.Option(
            metavar="N", help="The pause between snapshots.", show_default=f"{_SNAPSHOT_SECONDS}"
        ),
    ] = None,
    disk_dir: Annotated[
        str | None, typer.Option(metavar="DIR", help="Room for tables with disk=True.")
    ] = None,
    metrics_port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, metavar="N", help="Offer Prometheus metrics; 0 picks a free port."
        ),
    ] = None,
    metrics_host: _MetricsHost = None,
    log_level: Annotated[
        str | None,
        typer.Option(
            metavar="LEVEL",
            help=f"One of {', '.join(LEVELS)}.",
            show_default="SPARSELOOM_LOG_LEVEL, or info",
        ),
    ] = None,
) -> None:
    """Run a table server until it is stopped. The first line of output ends with its address."""
    from .commands.serve import serve_group, serve_tables

    # An unset shell variable must not stand for the current folder.
    for flag, folder in (("--data-dir", data_dir), ("--disk-dir", disk_dir)):
        if folder == "":
            raise typer.BadParameter(f"{flag} is empty; name a folder")
        if group and folder is not None:
            raise typer.BadParameter(f"a group server has no tables to keep; leave out {flag}")
        check_local(flag, folder or "")
    if snapshot_seconds is not None and data_dir is None:
        raise typer.BadParameter("--snapshot-seconds needs --data-dir")
    _check_metrics_host(metrics_host, metrics_port is not None)
    metrics = None if metrics_port is None else (metrics_host or LOOPBACK, metrics_port)
    level = level_in_environment() if log_level is None else check_level("--log-level", log_level)
    with logging_to_stderr(level or "info"):
        if group:
            serve_group(host, port, metrics)
        else:
            seconds = _SNAPSHOT_SECONDS if snapshot_seconds is None else snapshot_seconds
            data, disk = (Path(each) if each else None for each in (data_dir, disk_dir))
            serve_tables(host, port, data, seconds, disk, metrics)


@app.command()
def status(
    addresses: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="ADDRESS...",
            help="Each table server's HOST:PORT; commas separate them too.",
            show_default="SPARSELOOM_STORE",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the tables, clients, open steps and requests of a table server, or of several shards."""
    from .commands.status import show_status

    given = " ".join(addresses) if addresses else os.environ.get("SPARSELOOM_STORE", "")
    if not (listed := given.replace(",", " ").split()):
        raise typer.BadParameter("give a table server's HOST:PORT, or set SPARSELOOM_STORE")
    show_status(listed, as_json)
