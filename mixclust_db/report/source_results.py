"""Run the calls that the report shows for a source, and select the rows of one partition."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from mixclust_db.encoders.column_names import split_name
from mixclust_db.engine.model import Model, Models
from mixclust_db.engine.objects.reference_date import summarize_population
from mixclust_db.errors import MixclustError, format_names, format_suggestion
from mixclust_db.io.partitions import format_partition_key
from mixclust_db.io.scorer import get_used_columns
from mixclust_db.operations import get_calls
from mixclust_db.options import REPORT_OPTIONS

type Record = dict[str, Any]  # One row of a call's result.

_MONEY_WORDS = frozenset({"revenue", "sales", "spend", "amount", "turnover", "profit", "dollars", "gmv"})
_NON_ADDITIVE_WORDS = frozenset({"avg", "average", "mean", "median", "min", "max", "per", "rate", "ratio", "share"})


class SourceResults(NamedTuple):
    """The rows that each call of the same name returns for the source."""

    clusters: list[Record]
    outcomes: list[Record]
    rules: list[Record]
    transitions: list[Record]

    def select_partition(self, model: Model) -> SourceResults:
        """Return the rows of the partition of `model`."""
        label = format_partition_key(model.partition_key)
        return SourceResults(*([row for row in rows if row["partition"] == label] for rows in self))


def fetch_source_results(
    models: Models, run_call: Callable[..., pa.Table] | None, options: Mapping[str, Any]
) -> SourceResults | None:
    """Return the results for a source, or None if there is none.

    Args:
        models: The models of the report.
        run_call: Takes a call's name and its options, and runs it on the model and the source. None without a source.
        options: Any of REPORT_OPTIONS. None omits one.

    Raises:
        MixclustError: If an option is unknown or has no source to apply to, or a call fails.
    """
    given = {name: value for name, value in options.items() if value is not None}
    for name in sorted(given.keys() - REPORT_OPTIONS):
        raise MixclustError(f"report has no option '{name}'. {format_suggestion(name, REPORT_OPTIONS, 'options')}")
    if run_call is None:
        if given:
            raise MixclustError(f"The report uses {format_names(given)} only with a source; add the source.")
        return None
    given = {"object_id": models[0].options.object_id, "columns": _select_default_outcomes(models), **given}

    def fetch_rows(call: str) -> list[Record]:
        arguments = {name: value for name, value in given.items() if name in get_calls()[call].options}
        rows: list[Record] = run_call(call, **arguments).to_pylist()
        return rows

    has_dates = given.keys() & {"dates", "date_column"} or _has_event_dates(models)
    transitions = fetch_rows("transitions") if has_dates else []
    outcomes = fetch_rows("outcomes") if len(given["columns"]) else []
    clusters = fetch_rows("clusters")
    if not any(row["n"] for row in clusters):
        raise MixclustError("No row of the source has a cluster, so there is nothing to report; check its filter.")
    return SourceResults(clusters, outcomes, fetch_rows("rules"), transitions)


def has_money_name(name: str) -> bool:
    """Return whether the column `name` is like revenue or total_spend, but not like average_spend."""
    words = split_name(name)
    return not _MONEY_WORDS.isdisjoint(words) and _NON_ADDITIVE_WORDS.isdisjoint(words)


def _select_default_outcomes(models: Models) -> list[str]:
    """Return the numbers in `totals`, or else the first used one that is named like an amount of money."""
    model, used_names = models[0], get_used_columns(models)
    numbers = [column for column in model.schema.numeric if column.is_number]
    totals = [str(column.source_column) for column in numbers if column.statistic == "total"]
    names = [
        column.source_column or column.name
        for column in numbers
        if column.name in used_names and column.statistic in (None, "mean") and not column.encoder
    ]
    return sorted(totals, key=lambda name: not has_money_name(name)) or [*filter(has_money_name, names)][:1]


def _has_event_dates(models: Models) -> bool:
    """Return whether the labels depend on a date that varies within objects, as an order date does."""
    population = summarize_population(models) if models[0].featurizer else None
    if not (population and population.affects_labels):
        return False
    slices = models[0].require_featurizer().slices[population.column.column.name]
    means = [model.summary.overall.mean[0] for model in models]
    return any(mean[slices["oldest"].start] > mean[slices["newest"].start] for mean in means)
