"""Reads workbooks, and CSV files as spreadsheets and other programs export them.

DuckDB reads every field as a string, and a generated SELECT converts the types. `structure` and `header` locate the
table in the first lines of a file, `raw_rows` scans it, and `type_inference` selects one of the `value_formats` for
each column. What DuckDB's strict reader cannot read is first copied to regular CSV, by `workbook` or `regular_copy`.
The result is cached until a file changes.
"""

import os
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path

import duckdb

from mixclust_db.backends.duckdb.csv.regular_copy import write_regular_copy
from mixclust_db.backends.duckdb.csv.structure import CsvStructure, detect_structure
from mixclust_db.backends.duckdb.csv.type_inference import CsvSchema, infer_schema
from mixclust_db.backends.duckdb.templates import Sql, quote_literal
from mixclust_db.errors import MixclustError
from mixclust_db.io.files import create_temp_directory
from mixclust_db.options import Options
lazy from mixclust_db.backends.duckdb.csv.workbook import convert_sheet


def build_csv_select(paths: Sequence[str], options: Options) -> Sql:
    """Return a parenthesized SELECT of the typed rows of the files at `paths`.

    Raises:
        MixclustError: If a file is malformed, or a column that a call with `options` uses has an ambiguous type.
    """
    schema = get_csv_schema(paths, options.encoding, options.sheet)
    string_columns = []
    for name, column in schema.columns.items():
        label = f"The column '{name}' of '{os.path.basename(paths[0])}'"
        if column.ambiguity and _requires_known_type(name, options):
            raise MixclustError(f"{label} {column.ambiguity}, or name the column in exclude or categorical.")
        if _is_listed(name, *options.object_id, options.event_id or "", options.truth or ""):
            if column.is_lossy("numbers") or schema.find_collision(name):
                string_columns.append(name)
        # As strings these would stay distinct in the fit, but `predict` lacks the options and would merge them.
        elif _is_listed(name, *options.categorical_names, *options.partition_by) and (
            pair := schema.find_collision(name)
        ):
            raise MixclustError(
                f"{label} has {pair[0]!r} and {pair[1]!r}, which are read as one value; write them identically if "
                "they are equal, or else put a letter before each code, or fit and predict on a SELECT over "
                f"read_csv(..., types := {{{quote_literal(name)}: 'VARCHAR'}})."
            )
    return schema.build_select(string_columns)


def get_csv_schema(paths: Sequence[str], encoding: str | None, sheet: str | None) -> CsvSchema:
    """Return the schema of the files at `paths`, from the cache if none of them has changed."""
    try:
        file_versions = tuple(
            (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(os.stat, paths)
        )
        # Paths stay relative, or a working directory named like run=1 would add a column. './' keeps a '~' literal.
        explicit_paths = tuple(os.path.join(os.curdir, path) for path in paths)
        schemas = _get_cached_schemas(explicit_paths, encoding, sheet)
        for outdated_versions in schemas.keys() - {file_versions}:
            schemas.pop(outdated_versions, None)
        # If several threads read the files at once, all must use the copies that the cache keeps.
        return schemas.get(file_versions) or schemas.setdefault(
            file_versions, _load_schema(explicit_paths, encoding, sheet)
        )
    except duckdb.IOException as error:
        raise MixclustError(f"'{paths[0]}' cannot be read: {str(error).splitlines()[0]}.") from None
    except OSError as error:
        raise MixclustError(f"'{error.filename or paths[0]}' cannot be read: {error.strerror or error}.") from None


@lru_cache(maxsize=32)
def _get_cached_schemas(paths: tuple[str, ...], encoding: str | None, sheet: str | None) -> dict[object, CsvSchema]:
    """Return the mutable cache entry for these arguments, which maps the versions of the files to their schema."""
    return {}


def _load_schema(paths: Sequence[str], encoding: str | None, sheet: str | None) -> CsvSchema:
    """Call `_read_files`, and keep its temporary copies for as long as the schema exists."""
    with ExitStack() as cleanup:
        schema = _read_files(paths, encoding, sheet, cleanup)
        # Queries read the copies, so they are deleted only when the schema leaves the cache or the process exits.
        weakref.finalize(schema, cleanup.pop_all().close)
    return schema


def _read_files(paths: Sequence[str], encoding: str | None, sheet: str | None, cleanup: ExitStack) -> CsvSchema:
    """Call `infer_schema` on the files, or on temporary copies that `cleanup` deletes."""
    is_workbook = paths[0].lower().endswith((".xlsx", ".xlsm"))
    csv_paths = [
        convert_sheet(path, sheet, _create_copy_path(path, cleanup)) if is_workbook else path for path in paths
    ]
    structures = [detect_structure(path, encoding, "," if is_workbook else None) for path in csv_paths]
    structure = _find_common_structure(paths, structures)
    if encoding is None and all(structure.has_uniform_line_endings for structure in structures):
        with suppress(duckdb.InvalidInputException):
            return infer_schema(csv_paths, structure)
    copies = [write_regular_copy(path, encoding, structure, _create_copy_path(path, cleanup)) for path in csv_paths]
    try:
        return infer_schema(copies, structure._replace(skipped_row_count=1))
    except duckdb.InvalidInputException as error:
        cause = " ".join(line[:200] for line in str(error).partition("\nPossible")[0].splitlines()[:4] if line)
        raise MixclustError(f"'{os.path.basename(paths[0])}' cannot be read; correct it. {cause}") from None


def _create_copy_path(path: str, cleanup: ExitStack) -> Path:
    """Return a temporary path that keeps the file's name for messages, and directories like year=2024 for columns."""
    *parents, file_name = Path(path).parts
    directory = cleanup.enter_context(create_temp_directory()).joinpath(*(name for name in parents if "=" in name))
    directory.mkdir(parents=True, exist_ok=True)
    return directory / file_name


def _find_common_structure(paths: Sequence[str], structures: Sequence[CsvStructure]) -> CsvStructure:
    """Return the structure of the files, or raise MixclustError if one differs from the first."""
    for path, structure in zip(paths, structures, strict=True):
        if structure[:3] != structures[0][:3]:
            raise MixclustError(
                f"'{path}' differs from '{paths[0]}' in its columns, separator or title lines; "
                "make them match, or give a SELECT over read_csv(..., union_by_name := true)."
            )
    return min(structures, key=lambda structure: structure.header_width)


def _requires_known_type(name: str, options: Options) -> bool:
    """Return whether the result of the call depends on the inferred type of column `name`."""
    if options.model or options.truth:  # A model validates the types of its own columns.
        return False
    if _is_listed(name, *options.totals, options.row_weight or ""):
        return True
    if _is_listed(name, *options.exclude, *options.categorical_names, *options.object_id, *options.partition_by):
        return False
    return not options.include or _is_listed(name, *options.include)


def _is_listed(name: str, *names: str) -> bool:
    return name.lower() in map(str.lower, names)
