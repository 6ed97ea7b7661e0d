"""The `outcomes` call: how the clusters differ in columns such as revenue, response or churn."""

from typing import Any, Self

import numpy as np
import pyarrow as pa
lazy from scipy import special

from mixclust_db.encoders.structs import append_struct_fields
from mixclust_db.engine.explain.wide_range_cf import WideRangeCF
from mixclust_db.engine.model import Model, Models
from mixclust_db.engine.schema import FeatureSchema
from mixclust_db.engine.utils.arrays import Float64Array, compute_offsets
from mixclust_db.errors import MixclustError, OptionReference
from mixclust_db.io.batch_reader import BatchReader, Chunks
from mixclust_db.io.objects.chunks import concatenate_object_sizes, flatten_objects
from mixclust_db.io.outcome_columns import OutcomeColumn
from mixclust_db.io.schema import SourceSchema
from mixclust_db.operations.base import Call, build_model_listing
from mixclust_db.operations.model_scan import ModelScan
from mixclust_db.options import SOURCE_OPTIONS, Options

OUTCOMES_SCHEMA = pa.schema(
    {
        "cluster": pa.int32(),
        **dict.fromkeys(("name", "outcome", "statistic"), pa.string()),
        **dict.fromkeys(("n", "mean", "lower", "upper", "lift", "share_of_total"), pa.float64()),
        "n_rows": pa.int64(),
        "partition": pa.string(),
    }
)
_METRIC_NAMES = OUTCOMES_SCHEMA.names[4:-1]
UPPER_PROBABILITY = 0.975  # The upper end of a two-sided 95% interval.


class OutcomeAggregator(ModelScan[pa.Table]):
    """Sums the moments of each outcome by cluster. For objects it keeps those of their totals and of their maxima."""

    def __init__(self, models: Models, schema: SourceSchema, options: Options) -> None:
        super().__init__(models, schema, options)
        self._outcomes = _resolve_outcomes(models[0], schema, options)
        self.extra_column_names = [outcome.source.name for outcome in self._outcomes]
        self._has_objects = bool(options.object_id)
        self._weight_reader = BatchReader(FeatureSchema(()), schema, row_weight=self._row_weight)
        offsets = compute_offsets([model.k for model in models]).tolist()
        self._first_clusters = {model.partition_key: offset for model, offset in zip(models, offsets, strict=False)}
        dimension_count = len(self._outcomes) * (2 if self._has_objects else 1)
        # By the power to which the row weights are raised. Powers 0 and 2 give the row count and the effective size.
        powers = (0, 1, 2) if self._row_weight else (1,)
        self._moments = {power: WideRangeCF.create_zeros(offsets[-1], dimension_count, 0) for power in powers}
        self._has_fractional_weights = False

    def _merge_statistics(self, other: Self) -> None:
        for power, moments in self._moments.items():
            moments.merge(other._moments[power])
        self._has_fractional_weights |= other._has_fractional_weights
        for outcome, other_outcome in zip(self._outcomes, other._outcomes, strict=True):
            outcome.merge(other_outcome)

    def _build_result(self) -> pa.Table:
        return build_model_listing(OUTCOMES_SCHEMA, self.models, self._build_columns)

    def _process_batch(self, chunks: Chunks) -> None:
        has_fields = any(len(outcome.source.path) > 1 for outcome in self._outcomes)
        with_fields = [*map(append_struct_fields, chunks)] if has_fields else chunks
        numbers = np.vstack([self._read_outcome(outcome, with_fields) for outcome in self._outcomes])
        clusters = np.full(numbers.shape[1], -1, np.int32)
        for model, rows, indices in self._scorer.iter_partitions(chunks):
            labels = model.assign_labels(rows)
            clusters[indices] = np.where(labels >= 0, labels + self._first_clusters[model.partition_key], -1)
        no_slots, weights = np.empty((0, len(clusters)), np.int32), np.ones(len(clusters))
        if self._row_weight:
            weights = self._weight_reader.read(chunks).row_weights
            clusters[weights == 0] = -1
            self._has_fractional_weights |= bool((weights != np.floor(weights)).any())
        for power, moments in self._moments.items():
            moments.absorb_rows(numbers, no_slots, weights**power, clusters)

    def _read_outcome(self, outcome: OutcomeColumn, chunks: Chunks) -> Float64Array:
        name = outcome.source.name
        if not self._has_objects:
            return outcome.read_rows(pa.concat_arrays([chunk.field(name) for chunk in chunks]))
        values = pa.concat_arrays([rows.field(name) for rows in flatten_objects(chunks, [name])])
        return outcome.read_objects(values, concatenate_object_sizes(chunks))

    def _build_columns(self, model: Model) -> dict[str, Any]:
        """Return the output columns of a partition, by outcome and then by cluster id."""
        ids = sorted(model.ids.tolist())
        columns: dict[str, list[Any]] = {name: [] for name in OUTCOMES_SCHEMA.names[:-1]}
        for index, outcome in enumerate(self._outcomes):
            statistic = outcome.get_statistic(self._has_objects)
            dimension = 2 * index + (statistic != "mean of totals") if self._has_objects else index
            columns["cluster"] += ids
            columns["name"] += map(model.names.get, ids)
            columns["outcome"] += [outcome.source.name] * model.k
            columns["statistic"] += [statistic] * model.k
            for name, values in zip(_METRIC_NAMES, self._compute_metrics(model, outcome, dimension), strict=True):
                columns[name] += [value if np.isfinite(value) else None for value in values.tolist()]
        return columns

    def _compute_metrics(self, model: Model, outcome: OutcomeColumn, dimension: int) -> list[Float64Array]:
        """Return `_METRIC_NAMES` for the clusters of `model` in ascending order of id, NaN where undefined."""
        clusters = self._first_clusters[model.partition_key] + model.id_order
        by_power = [self._moments.get(power, self._moments[1]).take(clusters) for power in range(3)]
        moments = by_power[1]
        cf = moments.to_common_unit()
        total = cf.non_null_weight[:, dimension] * cf.mean[:, dimension]
        n_rows, n, n_squared = (
            sums.cf.n if outcome.is_checkbox else sums.cf.non_null_weight[:, dimension] for sums in by_power
        )
        with np.errstate(all="ignore"):
            mean = total / n if outcome.is_checkbox else np.where(n > 0, moments.mean[:, dimension], np.nan)
            # Whole weights count rows. Others are sampling weights, for which the size is that of Kish (1965).
            size = n**2 / n_squared if self._has_fractional_weights else n
            overall_total = total.sum() if total.sum() > 0 else np.nan  # A ratio to a loss would reverse its sign.
            share_of_total = total / overall_total
            lift = share_of_total * n.sum() / n
            if outcome.is_flag:
                lower, upper = _compute_rate_interval(mean, size)
            else:
                lower, upper = _compute_mean_interval(mean, moments.deviation[:, dimension], size)
        return [n, mean, lower, upper, lift, share_of_total, n_rows]


def _resolve_outcomes(model: Model, schema: SourceSchema, options: Options) -> list[OutcomeColumn]:
    """Return the outcomes that `columns` names, or else those in the `totals` of `model`."""
    names = options.columns or model.options.totals
    if not names:
        example = OptionReference("columns", ("revenue", "churned"))
        raise MixclustError(t"outcomes needs the columns to compare, as in {example}.")
    sources = [schema.find(name, "columns names") for name in names]
    for name in {source.name for source in sources}.intersection(schema.resolve_names(options.object_id, "object_id")):
        raise MixclustError(f"columns names '{name}', which is the object id; name an amount or a flag.")
    total_names = {name.lower() for name in model.options.totals}
    return [OutcomeColumn(source, is_total=source.name.lower() in total_names) for source in sources]


def _compute_rate_interval(rate: Float64Array, size: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Return the score interval of Wilson (1927) for each `rate` among `size` rows, or NaN where there are none."""
    with np.errstate(divide="ignore", invalid="ignore"):
        prior = special.ndtri(UPPER_PROBABILITY) ** 2 / size
        centre = (rate + prior / 2) / (1 + prior)
        margin = np.sqrt(prior * (rate * (1 - rate)).clip(0) + prior**2 / 4) / (1 + prior)
    return np.clip(centre - margin, 0, rate), np.clip(centre + margin, rate, 1)


def _compute_mean_interval(
    mean: Float64Array, deviation: Float64Array, size: Float64Array
) -> tuple[Float64Array, Float64Array]:
    """Return Student's interval for each `mean` of `size` rows with the population `deviation`; NaN below 2 rows."""
    degrees_of_freedom = np.where(size > 1 + 1e-9, size - 1, np.nan)
    margin = special.stdtrit(degrees_of_freedom, UPPER_PROBABILITY) * (deviation / np.sqrt(degrees_of_freedom))
    return mean - margin, mean + margin


CALLS = (
    Call(
        name="outcomes",
        arguments=("model", "source"),
        options=("columns", *SOURCE_OPTIONS),
        summary="The mean or rate of some columns in each cluster, with its 95% interval, lift and share of the total.",
        example="FROM mixclust.outcomes('segments', 'customers', columns := ['spend'])",
        schema=OUTCOMES_SCHEMA,
        aggregator=OutcomeAggregator,
    ),
)
