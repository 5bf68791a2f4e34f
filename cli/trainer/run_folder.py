"""Which run owns an output folder: its record `run.json`, its lock, and its checkpoints."""

import enum
import fcntl
import hashlib
import json
import os
import re
import secrets
import shutil
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from ...comm.environment import FIRST_ATTEMPT_VARIABLE
from ...core.errors import InvalidArgumentError
from ...core.files import make_folder, sync
from ..data.dataset import Dataset
from ..data.request import Request
from ..files import write_json
from ..reading.column_names import LABEL
from ..reading.options import ReadOptions
from ..reading.text_table import listing
from .loop import Settings
from .model_folder import DESCRIPTION_FILE

RECORD_FILE = "run.json"
CHECKPOINTS_PATTERN = r"checkpoints-[0-9a-f]{16}"


class EarlierRun(enum.Enum):
    """What to do if the output folder holds an earlier run."""

    REFUSE = enum.auto()
    RESUME = enum.auto()
    OVERWRITE = enum.auto()

    @classmethod
    def from_flags(cls, resume: bool, overwrite: bool) -> "EarlierRun":
        """--resume wins, so that it can be added to a command that had --overwrite."""
        return cls.RESUME if resume else cls.OVERWRITE if overwrite else cls.REFUSE


class DataFile(msgspec.Struct):
    name: str
    digest: str


class Launch(msgspec.Struct):
    """Identifies one call of a launcher, across the restarts of its ranks."""

    job: str
    launcher: str


class RunRecord(msgspec.Struct, kw_only=True):
    format: Literal["sparseloom-trainer-run"]
    version: Literal[1, 2]
    flags: dict[str, Any]
    files: list[DataFile]
    fingerprint: str
    # A new name for each run, so that a new record never points to an older run's checkpoints.
    checkpoints: Annotated[str, msgspec.Meta(pattern=rf"\A{CHECKPOINTS_PATTERN}\Z")]
    launch: Launch | None
    finished: bool = False

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD_FILE, msgspec.to_builtins(self))

    def change_of_flags(self, flags: dict[str, Any]) -> str:
        return ", ".join(
            f"{name} was {_shown(self.flags.get(name))} and is now {_shown(value)}"
            for name, value in flags.items()
            # A finished run may have replaced the model that it started from.
            if self.flags.get(name) != value and not (self.finished and name == "--start-from")
        )

    def change_of_data(self, dataset: Dataset) -> str | None:
        now = data_files(dataset)
        if len(now) != len(self.files):
            then, found = (listing((file.name for file in each), 5) for each in (self.files, now))
            return f"it read {then}, and the files are now {found}"
        for old, new in zip(self.files, now, strict=True):
            if old.digest != new.digest:
                return f"{new.name} " + (
                    "has changed" if old.name == new.name else f"differs from its {old.name}"
                )
        is_comparable = not (self.finished and self.flags.get("--start-from"))
        if is_comparable and dataset.fingerprint() != self.fingerprint:
            return "its files are now read otherwise, or split otherwise between DATA and --valid"
        return None

    def is_of_this_launch(self) -> bool:
        """True in a rank that a launcher has restarted."""
        now = current_launch()
        if now is None or self.launch is None or now.job != self.launch.job:
            return False
        # Hosts that are numbered as they come may hand rank 0 to another launcher.
        is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        return now.launcher == self.launch.launcher or (is_restart and now.job != "none")


def read_record(folder: Path) -> RunRecord | None:
    path = folder / RECORD_FILE
    try:
        return msgspec.convert(json.loads(path.read_bytes()), RunRecord)
    except FileNotFoundError:
        return None
    except (ValueError, msgspec.ValidationError) as error:
        raise InvalidArgumentError(
            f"{path} exists and is not from a run that this version can resume or replace "
            f"({error}); move it or choose another --out"
        ) from error


def flags_of(request: Request, settings: Settings) -> dict[str, Any]:
    """The flags that affect the model, and so must not change on --resume."""
    reading = {k: v for k, v in vars(request.options).items() if k not in ReadOptions.NO_FLAGS}
    reading["names"] = reading["names"] and ",".join(reading["names"])
    values = {
        "label": request.label.column or LABEL,
        "positive": request.label.positive,
        "threshold": request.label.threshold,
        "regression": request.label.is_numeric or None,
        "history": ",".join(map("=".join, request.histories)) or None,
        "split_by": request.split_by,
        "split_at": request.split_at,
        "group": request.group,
        "start_from": settings.earlier and settings.earlier.export.name,
        # None where they are off, as in a run of version 1.
        "refit": settings.refit or None,
        "blend": settings.blend or None,
        **{name: ",".join(each) or None for name, each in vars(request.overrides).items()},
        "format": reading.pop("file_format"),
        **reading,
        "skip_bad_rows": request.skip_bad_rows,
        "model": settings.model,
        "epochs": settings.max_epochs,
        "batch_size": settings.batch_size,
        "seed": settings.seed,
        "shuffle_rows": settings.shuffle_rows,
    }
    plain = msgspec.to_builtins(values)
    return {f"--{name.replace('_', '-')}": value for name, value in plain.items()}


def data_files(dataset: Dataset) -> list[DataFile]:
    digests = [hashlib.sha256() for _ in dataset.files]
    for block in dataset.blocks:
        digests[block.file].update(msgspec.json.encode(block.span))
    return [
        DataFile(file.name, digest.hexdigest())
        for file, digest in zip(dataset.files, digests, strict=True)
    ]


def current_launch() -> Launch | None:
    job = os.environ.get(FIRST_ATTEMPT_VARIABLE) or os.environ.get("TORCHELASTIC_RUN_ID")
    if job is None:
        return None
    parent, started = os.getppid(), ""
    with suppress(OSError):  # in a container, each launcher may have the same process id
        started = Path(f"/proc/{parent}/stat").read_text().rpartition(") ")[2].split()[19]
    return Launch(job, f"{socket.gethostname()}/{parent}/{started}")


def _shown(value: Any) -> str:
    return "not given" if value is None else repr(value)


def run_to_resume(folder: Path, flags: dict[str, Any], earlier: EarlierRun) -> RunRecord | None:
    """The record of the run to resume, or None if a new one may start. Raises if neither may."""
    record, has_model = read_record(folder), (folder / DESCRIPTION_FILE).exists()
    if record and record.finished and not has_model:
        return None
    if record and (earlier is EarlierRun.RESUME or record.is_of_this_launch()):
        _refuse_change(record.change_of_flags(flags), "flags", folder)
        return record
    if earlier is EarlierRun.OVERWRITE:
        return None
    if record and not record.finished and has_checkpoint(folder / record.checkpoints):
        raise InvalidArgumentError(
            f"{folder} holds a run that has not finished; add --resume to go on with it or "
            "--overwrite to discard it, or choose another --out"
        )
    if has_model:
        raise InvalidArgumentError(
            f"{folder} holds the model of an earlier run; add --overwrite to replace it, or "
            "choose another --out"
        )
    return None


def resumes_version_1(folder: Path, earlier: EarlierRun) -> bool:
    record = read_record(folder)
    if record is None or (record.finished and not (folder / DESCRIPTION_FILE).exists()):
        return False
    return record.version == 1 and earlier is EarlierRun.RESUME


def claim(
    folder: Path, flags: dict[str, Any], dataset: Dataset, earlier: EarlierRun, held: ExitStack
) -> RunRecord:
    """Makes the folder this run's, and keeps other runs out for as long as `held` lasts."""
    make_folder(folder)
    _lock(folder, held)
    if record := run_to_resume(folder, flags, earlier):
        _refuse_change(record.change_of_data(dataset), "data", folder)
    else:
        record = RunRecord(
            format="sparseloom-trainer-run",
            version=2,
            flags=flags,
            files=data_files(dataset),
            fingerprint=dataset.fingerprint(),
            checkpoints=f"checkpoints-{secrets.token_hex(8)}",
            launch=None,
        )
    if not record.finished:
        record.launch = current_launch()
        record.write(folder)
    _remove_needless_checkpoints(folder, record)
    return record


def finish(folder: Path, record: RunRecord) -> None:
    record.finished = True
    record.write(folder)
    _remove_needless_checkpoints(folder, record)


def tidy_if_finished(folder: Path) -> bool:
    """True if the run has finished. Rank 0 may then have died before it removed the checkpoints."""
    record = read_record(folder)
    if record is None or not record.finished:
        return False
    _remove_needless_checkpoints(folder, record)
    return True


def has_checkpoint(checkpoints: Path) -> bool:
    return any(checkpoints.glob("*/checkpoint-*"))


def is_run_file(folder: Path, path: Path) -> bool:
    with suppress(ValueError, IndexError):
        top = path.resolve().relative_to(folder.resolve()).parts[0]
        return top == RECORD_FILE or bool(re.fullmatch(CHECKPOINTS_PATTERN, top))
    return False


def _refuse_change(change: str | None, subject: str, folder: Path) -> None:
    if change:
        raise InvalidArgumentError(
            f"cannot resume the run in {folder}: {change}; give the same {subject}, or start again "
            "with --overwrite in place of --resume"
        )


def _remove_needless_checkpoints(folder: Path, record: RunRecord) -> None:
    needed = None if record.finished else record.checkpoints
    for path in list(folder.iterdir()):
        if re.fullmatch(CHECKPOINTS_PATTERN, path.name) and path.name != needed:
            sync(folder)  # the record that no longer needs them must reach the disk first
            shutil.rmtree(path, ignore_errors=True)


def _lock(folder: Path, held: ExitStack) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    held.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InvalidArgumentError(
            f"another run is training in {folder}; wait for it, or choose another --out"
        ) from None
    except OSError:  # the file system has no locks
        pass
