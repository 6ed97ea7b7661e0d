"""The `transitions` call: how many objects moved between clusters from one date to the next."""

from collections import Counter
from dataclasses import replace
from datetime import date, timedelta
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa

from mixclust_db.encoders.arrow_decoding import decode_numbers
from mixclust_db.engine.model import Models
from mixclust_db.engine.objects.reference_date import DateHistogram, find_last_day, summarize_population
from mixclust_db.engine.schema import SECONDS_PER_DAY
from mixclust_db.engine.utils.arrays import BoolArray, Int64Array, compute_offsets, compute_weighted_quantiles
from mixclust_db.errors import MixclustError, OptionReference, format_names
from mixclust_db.io.batch_reader import Chunks
from mixclust_db.io.objects.chunks import SourceSummary, filter_object_rows, flatten_objects, get_object_sizes
from mixclust_db.io.partitions import format_partition_key
from mixclust_db.io.schema import SourceSchema
from mixclust_db.io.scorer import Scorer
from mixclust_db.operations.base import Call
from mixclust_db.operations.model_scan import ModelScan
from mixclust_db.options import Options

TRANSITIONS_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("from_date", "to_date"), pa.date32()),
        **dict.fromkeys(("from_cluster", "to_cluster"), pa.int32()),
        "n": pa.int64(),
        "share": pa.float64(),
        **dict.fromkeys(("from_name", "to_name", "partition"), pa.string()),
    }
)
DEFAULT_PERIOD_COUNT = 3
_EPOCH = date(1970, 1, 1)
_MONTH_STEPS, _DAY_STEPS = (12, 6, 3, 2, 1), (14, 7, 3, 1)
START_QUANTILE = 0.01  # Of the objects' first days. It marks the start of the history, whatever stray dates precede it.


class TransitionAggregator(ModelScan[pa.Table]):
    """Scores each object at every date on its rows up to that day, and counts the pairs of consecutive clusters."""

    def __init__(self, models: Models, schema: SourceSchema, options: Options) -> None:
        if not models[0].featurizer:
            object_id = OptionReference("object_id", "customer_id")
            raise MixclustError(
                t"transitions follows objects over time, but this is a model of rows; fit with {object_id}."
            )
        super().__init__(models, schema, options)
        self._schema, self._options = schema, options
        self._date_name = _resolve_date_column(models, schema, options)
        self.extra_column_names = [self._date_name]
        self._scorers = self._create_scorers([*map(date.fromisoformat, options.dates)])
        # By model index, pair of dates and pair of cluster ids, in which 0 stands for none.
        self._counts: Counter[tuple[int, date, date, int, int]] = Counter()

    def _merge_statistics(self, other: Self) -> None:
        self._counts.update(other._counts)

    def _build_result(self) -> pa.Table:
        origin_counts: Counter[tuple[Any, ...]] = Counter()
        for key, n in self._counts.items():
            origin_counts[key[:-1]] += n
        records = []
        for key, n in sorted(self._counts.items()):
            model_index, from_date, to_date, from_id, to_id = key
            model = self.models[model_index]
            values = (from_date, to_date, from_id or None, to_id or None, n, n / origin_counts[key[:-1]])
            names = (model.names.get(from_id), model.names.get(to_id), format_partition_key(model.partition_key))
            records.append(dict(zip(TRANSITIONS_SCHEMA.names, (*values, *names), strict=True)))
        return pa.Table.from_pylist(records, TRANSITIONS_SCHEMA)

    def _create_scorers(self, dates: list[date]) -> dict[date, Scorer]:
        return {day: Scorer(self.models, self._schema, replace(self._options, as_of=day.isoformat())) for day in dates}

    def _process_batch(self, chunks: Chunks) -> None:
        if not self._scorers:
            histogram = SourceSummary.from_chunk(chunks[0]).get_histogram(self._date_name)
            self._scorers = self._create_scorers(select_default_dates(histogram))
        for chunk in chunks:
            (rows,) = flatten_objects([chunk], [self._date_name])
            days = np.floor(decode_numbers(rows.field(0)) / SECONDS_PER_DAY)
            model_indices = self._scorer.find_model_indices([chunk])
            ids = {
                day: _score_rows(scorer, chunk, days <= (day - _EPOCH).days) for day, scorer in self._scorers.items()
            }
            for from_date, to_date in pairwise(ids):
                triples = np.array([model_indices, ids[from_date], ids[to_date]])
                triples = triples[:, triples[1:].any(axis=0)]
                shape = triples.max(axis=1, initial=0) + 1
                cells, counts = np.unique(np.ravel_multi_index(tuple(triples), shape), return_counts=True)
                for (model_index, from_id, to_id), n in zip(
                    np.transpose(np.unravel_index(cells, shape)).tolist(), counts.tolist(), strict=True
                ):
                    self._counts[model_index, from_date, to_date, from_id, to_id] += n


def _score_rows(scorer: Scorer, objects: pa.StructArray, is_visible: BoolArray) -> Int64Array:
    """Return the cluster id of each of `objects` from its rows that are marked in `is_visible`, or 0 if it has none."""
    sizes = np.diff(compute_offsets(is_visible)[compute_offsets(get_object_sizes(objects))])
    ids = np.zeros(len(objects), np.int64)
    if sizes.any():
        ids[sizes > 0] = scorer.predict_clusters(filter_object_rows(objects, is_visible, sizes))
    return ids


def select_default_dates(histogram: DateHistogram) -> list[date]:
    """Return dates a whole number of months or days apart, which end on the last day of regular activity.

    The step is the longest that leaves at least one step of history before the first date.
    """
    last = find_last_day(histogram.last_days)
    if last is None:
        return []
    first_days, counts = np.array([*histogram.first_days.items()], float).T
    (first_day,) = compute_weighted_quantiles(first_days, counts, np.array([START_QUANTILE]))
    max_step_days = (last.day - first_day) / (DEFAULT_PERIOD_COUNT + 1)
    end, periods = _EPOCH + timedelta(last.day), range(DEFAULT_PERIOD_COUNT, -1, -1)
    if months := next((step for step in _MONTH_STEPS if 30 * step <= max_step_days), None):
        return [_subtract_months(end, months * period) for period in periods]
    days = next((step for step in _DAY_STEPS if step <= max_step_days), 1)
    return [end - timedelta(days * period) for period in periods]


def _subtract_months(day: date, months: int) -> date:
    """Return the same day of the month `months` earlier. The last day of a month gives a last day."""
    year, month = divmod(12 * day.year + day.month - months, 12)
    month_end = date(year, month + 1, 1) - timedelta(1)
    return month_end if (day + timedelta(1)).day == 1 else month_end.replace(day=min(day.day, month_end.day))


def _resolve_date_column(models: Models, schema: SourceSchema, options: Options) -> str:
    """Return `date_column`, or else the model's column of events or its reference date, or else the only one."""
    id_names = schema.resolve_names(options.object_id, "object_id")
    names = [column.name for column in schema.columns if column.is_date and column.name not in id_names]
    if not names:
        raise MixclustError("transitions needs the date of each row, but the source has no date or timestamp column.")
    if options.date_column:
        source = schema.find(options.date_column, "date_column names")
        if source.name not in names:
            raise MixclustError(
                f"date_column names '{source.name}', which is {source.shown_type}; name one of {format_names(names)}."
            )
        return source.name
    events, population = models[0].require_featurizer().events, summarize_population(models)
    fitted_name = (events and events.date_name) or (population and population.column.column.name)
    if fitted_name and (fitted := schema.get(fitted_name)) and fitted.name in names:
        return fitted.name
    if len(names) > 1:
        raise MixclustError(
            t"The source has the date columns {format_names(names)}; "
            t"name the one that dates each row, as in {OptionReference('date_column', names[0])}."
        )
    return names[0]


CALLS = (
    Call(
        name="transitions",
        arguments=("model", "source"),
        options=("dates", "date_column", "object_id"),
        summary="How many objects moved from each cluster to each other one between consecutive dates.",
        example="FROM mixclust.transitions('order_segments', 'orders', dates := ['2025-06-30', '2025-12-31'])",
        schema=TRANSITIONS_SCHEMA,
        aggregator=TransitionAggregator,
    ),
)
