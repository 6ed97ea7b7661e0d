"""The commands and their parameters. A command's docstring is its help text.

Each command opens a session and delegates to a lazily imported module, so that `--help` does not load the engine.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any
lazy from importlib import metadata

import typer

from mixclust_db.cli import flags
from mixclust_db.errors import MixclustError
from mixclust_db.options import (
    CLUSTER_OPTIONS,
    FILE_OPTIONS,
    FIT_OPTIONS,
    REPORT_OPTIONS,
    SCORING_OPTIONS,
    SOURCE_OPTIONS,
)
lazy from mixclust_db.cli import actions, analysis, remote, script
lazy from mixclust_db.cli.output import Output
lazy from mixclust_db.cli.session import Session, is_database, open_session
lazy from mixclust_db.dbt.command import run_dbt

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "token_normalize_func": flags.normalize_flag},
)


def _create_flag(*spellings: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(*spellings, help=help, metavar=metavar, show_default=False)


def _create_argument(metavar: str, help: str) -> Any:
    return typer.Argument(help=help, metavar=metavar, show_default=False)


Source = Annotated[
    str | None,
    _create_argument(
        "SOURCE", "A CSV, Excel, Parquet, JSON or DuckDB file, a table in --db, a SELECT, or - for stdin."
    ),
]
ModelName = Annotated[str, _create_argument("MODEL", "A model's Parquet file, or its table in the database.")]
Table = Annotated[str | None, _create_flag("--table", "-t", metavar="NAME", help="The source's table in the database.")]
Database = Annotated[str | None, _create_flag("--db", metavar="FILE", help="A DuckDB file that holds the tables.")]
Url = Annotated[
    str | None, _create_flag("--from", metavar="URL", help="A postgresql:// database that holds the tables.")
]
File = Annotated[str | None, _create_flag("--output", "-o", metavar="FILE", help="Write this file.")]
Format = Annotated[
    str | None, _create_flag("--format", metavar="NAME", help="csv, tsv, json, jsonl, parquet, xlsx or table.")
]
Raw = Annotated[bool, _create_flag("--raw", help="In CSV, put no apostrophe before text that looks like a formula.")]
Into = Annotated[str | None, _create_flag("--into", metavar="NAME", help="Create this table in the database.")]
Replace = Annotated[bool, _create_flag("--replace", help="Let --into replace an existing table.")]
View = Annotated[bool, _create_flag("--view", help="With --from: let --into be a view.")]
Quiet = Annotated[bool, _create_flag("--quiet", "-q", help="Print no progress and no notes.")]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"mixclust {metadata.version('mixclust-db')}")
        raise typer.Exit


@app.callback()
def handle_global_flags(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Find segments in a table of numbers, categories, dates and missing values. For a tour, run: mixclust demo"""


@app.command()
@flags.add_option_flags((*CLUSTER_OPTIONS, *FILE_OPTIONS))
def cluster(
    source: Source = None,
    table: Table = None,
    db: Database = None,
    url: Url = None,
    output: File = None,
    format: Format = None,
    raw: Raw = False,
    into: Into = None,
    view: View = False,
    replace: Replace = False,
    quiet: Quiet = False,
    **options: Any,
) -> None:
    """Label every row, or every object, with its cluster.

    Example: mixclust cluster customers.csv --k 4 --exclude customer_id
    """
    destination = Output(output, format, raw, into, replace)
    _validate_remote_flag(url, "--view", view)
    with _open_source(source, table, db, into, quiet, url) as (session, name):
        if url:
            remote.run_cluster(session, url, _validate_remote_table(name), destination, view, options)
        else:
            actions.run_cluster(session, session.resolve_input(name), destination, options)


@app.command()
@flags.add_option_flags((*FIT_OPTIONS, *FILE_OPTIONS))
def fit(
    source: Source = None,
    table: Table = None,
    db: Database = None,
    url: Url = None,
    output: File = None,
    into: Into = None,
    replace: Replace = False,
    quiet: Quiet = False,
    **options: Any,
) -> None:
    """Fit a model, save it, and print its clusters.

    Example: mixclust fit customers.csv --k 4 -o segments.parquet
    """
    destination = Output(output, into=into, replace=replace)
    with _open_source(source, table, db, into, quiet, url) as (session, name):
        if url:
            remote.run_fit(session, url, _validate_remote_table(name), destination, options)
        else:
            actions.run_fit(session, session.resolve_input(name), destination, options)


@app.command()
@flags.add_option_flags((*SCORING_OPTIONS, *FILE_OPTIONS))
def predict(
    model: ModelName,
    source: Source = None,
    table: Table = None,
    db: Database = None,
    url: Url = None,
    output: File = None,
    format: Format = None,
    raw: Raw = False,
    into: Into = None,
    view: View = False,
    replace: Replace = False,
    quiet: Quiet = False,
    **options: Any,
) -> None:
    """Label rows, or objects, with a saved model.

    Example: mixclust predict segments.parquet new_customers.csv -o labelled.csv
    """
    destination = Output(output, format, raw, into, replace)
    _validate_remote_flag(url, "--view", view)
    with _open_source(source, table, db, into, quiet, url) as (session, name):
        if url:
            remote.run_predict(session, url, model, _validate_remote_table(name), destination, view, options)
        else:
            actions.run_predict(session, model, session.resolve_input(name), destination, options)


@app.command()
@flags.add_option_flags(("new_objects", *SOURCE_OPTIONS, *FILE_OPTIONS))
def update(
    model: ModelName,
    source: Source = None,
    table: Table = None,
    db: Database = None,
    url: Url = None,
    output: File = None,
    into: Into = None,
    replace: Replace = False,
    quiet: Quiet = False,
    **options: Any,
) -> None:
    """Add new rows to a model, save it, and print its clusters.

    Example: mixclust update segments.parquet new_customers.csv -o segments.parquet
    """
    destination = Output(output, into=into, replace=replace)
    with _open_source(source, table, db, into, quiet, url) as (session, name):
        if url:
            remote.run_update(session, url, model, _validate_remote_table(name), destination, options)
        else:
            actions.run_update(session, model, session.resolve_input(name), destination, options)


def _add_analysis_command(
    call: str, option_names: tuple[str, ...], summary: str, example: str, needs_source: bool = True
) -> None:
    """Add the command for a `call` that reduces a model and a source to a small table."""

    @flags.add_option_flags((*option_names, *FILE_OPTIONS))
    def run_command(
        model: ModelName,
        source: Source = None,
        table: Table = None,
        db: Database = None,
        url: Url = None,
        output: File = None,
        format: Format = None,
        raw: Raw = False,
        into: Into = None,
        replace: Replace = False,
        quiet: Quiet = False,
        **options: Any,
    ) -> None:
        destination = Output(output, format, raw, into, replace)
        has_source = needs_source or source or table
        with _open_source(source, table, db, into, quiet, url) as (session, name):
            if url:
                name = _validate_remote_table(name) if has_source else None
                remote.run_analysis(session, url, call, model, name, destination, options)
            else:
                name = session.resolve_input(name) if has_source else None
                analysis.run_analysis(session, call, model, name, destination, options)

    run_command.__name__, run_command.__doc__ = call, f"{summary}\n\nExample: mixclust {call} {example}"
    app.command()(run_command)


_add_analysis_command(
    "clusters",
    SOURCE_OPTIONS,
    "List the clusters with their names and descriptions. With a source, count its rows in each.",
    "segments.parquet",
    needs_source=False,
)
_add_analysis_command(
    "profile",
    SOURCE_OPTIONS,
    "Show what sets each cluster apart. With a source, the statistics are exact.",
    "segments.parquet",
    needs_source=False,
)
_add_analysis_command(
    "stability",
    SOURCE_OPTIONS,
    "Show which clusters refits reproduce. With a source, they resample its rows.",
    "segments.parquet",
    needs_source=False,
)
_add_analysis_command(
    "drift",
    SOURCE_OPTIONS,
    "Show how far the cluster shares and each column have moved since the fit.",
    "segments.parquet new_customers.csv",
)
_add_analysis_command(
    "rules",
    ("max_rules", "dialect", *SOURCE_OPTIONS),
    "Approximate the clusters by a few short SQL conditions.",
    "segments.parquet customers.csv --max-rules 8",
)
_add_analysis_command(
    "outcomes",
    ("columns", *SOURCE_OPTIONS),
    "Compare the clusters in amounts and flags, such as revenue or churn.",
    "segments.parquet customers.csv --columns spend,churned",
)
_add_analysis_command(
    "transitions",
    ("dates", "date_column", "object_id"),
    "Count the objects that moved between clusters from date to date.",
    "segments.parquet orders.csv --dates 2025-06-30,2025-12-31",
)


@app.command()
@flags.add_option_flags(REPORT_OPTIONS)
def report(
    model: ModelName,
    source: Source = None,
    table: Table = None,
    db: Database = None,
    url: Url = None,
    output: Annotated[
        str | None,
        _create_flag(
            "--output", "-o", metavar="FILE", help="Write this file. Default: report.html, numbered if it exists."
        ),
    ] = None,
    quiet: Quiet = False,
    **options: Any,
) -> None:
    """Write a model's report: one HTML file that works offline. A source adds outcomes, rules and transitions.

    Example: mixclust report segments.parquet orders.csv -o segments.html
    """
    with _open_source(source, table, db, None, quiet, url) as (session, name):
        loaded_model, run_call = _load_model(session, url, model), None
        if url and name:
            run_call = remote.bind_source(url, loaded_model, name)
        elif source or table:
            run_call = actions.bind_source(session, loaded_model, session.resolve_input(name))
        actions.run_report(session, loaded_model, run_call, output, options)


@app.command()
@flags.add_option_flags(SCORING_OPTIONS)
def export(
    model: ModelName,
    source: Annotated[
        str | None, _create_argument("SOURCE", "The table to score or, with --dbt, its dbt model.")
    ] = None,
    table: Annotated[str | None, _create_flag("--table", "-t", metavar="NAME", help="The same as SOURCE.")] = None,
    dialect: Annotated[
        str | None,
        _create_flag("--dialect", metavar="NAME", help="duckdb (the default), postgres, spark, snowflake..."),
    ] = None,
    dbt: Annotated[bool, _create_flag("--dbt", help="Write a dbt model that reads ref(SOURCE).")] = False,
    db: Database = None,
    url: Url = None,
    output: File = None,
    quiet: Quiet = False,
    **options: Any,
) -> None:
    """Write a plain SELECT that scores a table with no Python.

    Example: mixclust export segments.parquet customers --dialect postgres --dbt -o segments.sql
    """
    name = _select_source(source, table)
    if name is None:
        raise MixclustError("Name the table to score, as in: mixclust export segments.parquet customers")
    with _open_source(None, None, db, None, quiet, url) as (session, _):
        loaded_model = _load_model(session, url, model)
        actions.run_export(session, loaded_model, name, dbt, output or "-", {**options, "dialect": dialect})


@app.command()
def sql(
    statements: Annotated[str, _create_argument("SQL", "Statements, a file that holds them, or - for stdin.")],
    db: Database = None,
    read_only: Annotated[bool, _create_flag("--read-only", help="Open --db for reading only.")] = False,
    output: File = None,
    format: Format = None,
    raw: Raw = False,
    quiet: Quiet = False,
) -> None:
    """Run SQL in DuckDB with the mixclust calls loaded.

    Example: mixclust sql "FROM mixclust.help()"
    """
    with open_session(db, not read_only, quiet) as session:
        script.run_script(session, statements, Output(output, format, raw))


@app.command(
    context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False, "help_option_names": ["--help"]}
)
def dbt(
    arguments: Annotated[list[str], _create_argument("ARGUMENTS", "A dbt command, such as build, with its flags.")],
) -> int:
    """Run dbt, and fit each mixclust_model that is due over the profile's connection.

    Example: mixclust dbt build --select +customer_segments
    """
    return run_dbt(arguments)


@app.command()
def demo(
    output: Annotated[
        str | None,
        _create_flag(
            "--output",
            "-o",
            metavar="FILE",
            help="Write the report here. Default: mixclust-demo.html, numbered if it exists.",
        ),
    ] = None,
) -> None:
    """Segment an example shop, and write its report.

    Example: mixclust demo
    """
    with open_session(None) as session:
        actions.run_demo(session, output)


@contextmanager
def _open_source(
    source: str | None, table: str | None, db: str | None, into: str | None, quiet: bool, url: str | None = None
) -> Iterator[tuple[Session, str | None]]:
    """Yield a session and the name of the source in it. A DuckDB file given as `source` is treated as --db."""
    if source and not db and (is_database(source) or source.lower().endswith(".duckdb")):
        source, db = None, source
    if url and db:
        raise MixclustError("--from and a DuckDB file both name a database; give only one.")
    if (table or into) and not (db or url):
        raise MixclustError(f"{'--table' if table else '--into'} needs a database; add --db FILE or --from URL.")
    with open_session(db, bool(into), quiet) as session:
        yield session, _select_source(source, table)


def _select_source(source: str | None, table: str | None) -> str | None:
    """Return whichever of SOURCE and --table was given."""
    if source and table:
        raise MixclustError(f"The source is given twice, as '{source}' and by --table; remove one.")
    return source or table


def _load_model(session: Session, url: str | None, name: str) -> actions.RegisteredModel:
    if url:
        return remote.load_model(session, url, name)
    return actions.load_model(session, name)


def _validate_remote_flag(url: str | None, flag: str, is_used: bool) -> None:
    """Raise MixclustError if `flag` is used without --from."""
    if is_used and not url:
        raise MixclustError(f"{flag} applies to a table on a server; add --from URL, or remove it.")


def _validate_remote_table(name: str | None) -> str:
    if name is None:
        raise MixclustError("--from needs --table, the table on the server to read.")
    return name
