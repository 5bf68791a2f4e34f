"""Shortcuts for the tests of the trainer's input."""

from sparseloom.cli.columns.labels import LabelRule
from sparseloom.cli.columns.roles import RoleOverrides
from sparseloom.cli.data.prepare import prepare
from sparseloom.cli.data.request import Request
from sparseloom.cli.reading.opening import align_columns, open_files
from sparseloom.cli.reading.options import ReadOptions
from sparseloom.cli.reading.text_table import refuse


def write(folder, *contents):
    paths = [folder / f"part{index}" for index in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return paths


def open_one(folder, content, expected=(), **options):
    return open_files(write(folder, content), expected, ReadOptions(**options), folder)[0]


def as_lists(table):
    return {name: column.to_pylist() for name, column in table.columns.items()}


def read_paths(paths, scratch, expected=(), on_bad_row=refuse, **options):
    files = open_files(paths, expected, ReadOptions(**options, is_for_training=True), scratch)
    align_columns(files)
    columns = {name: [] for name in files[0].names}
    for file in files:
        for _, table in file.scan(columns, on_bad_row):
            for name, values in as_lists(file.respelled(table)).items():
                columns[name] += values
    return columns


def read(folder, *contents, **options):
    return read_paths(write(folder, *contents), folder, **options)


def prepared(folder, content, label="y", notes=None, skip_bad_rows=False, overrides=(), **options):
    request = Request(
        write(folder, content),
        LabelRule(label) if isinstance(label, str) else label,
        overrides=RoleOverrides(**dict(overrides)),
        options=ReadOptions(**options),
        skip_bad_rows=skip_bad_rows,
    )
    return prepare(request, folder, ([] if notes is None else notes).append)
