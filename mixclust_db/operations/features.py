"""The `features` call: how a model uses each source column, or why it ignores it."""

from typing import Any, cast

import numpy as np
import pyarrow as pa

from mixclust_db.encoders.registry import get_encoder
from mixclust_db.engine.methods import get_method
from mixclust_db.engine.methods.base import EFFECTIVE_WEIGHTS, ReweightingMethod
from mixclust_db.engine.model import Model, Models
from mixclust_db.engine.objects.featurizer import ColumnFeaturizer
from mixclust_db.engine.schema import Column, ColumnReason, explains_object_weight
from mixclust_db.engine.utils.arrays import sum_runs
from mixclust_db.operations.base import Call, build_model_listing
from mixclust_db.options import Options

FEATURES_SCHEMA = pa.schema(
    {
        "name": pa.string(),
        "role": pa.string(),
        "reason": pa.string(),
        "transform": pa.string(),
        "weight": pa.float64(),
        "missing": pa.int64(),
        "type": pa.string(),
        "partition": pa.string(),
        "encoder": pa.string(),
    }
)
_STATISTIC_DESCRIPTIONS = {
    "mean": "mean",
    "deviation": "deviation",
    "below": "distribution",
    "total": "total",
    "newest": "age of the newest on {date}",
    "oldest": "age of the oldest",
    "mix": "shares of {width} categories",
    "items": "themes of its items",
    "shape": "shape",
    "event_gap": "time between {noun}s",
    "event_value": "value per {noun}",
    "return_share": "share returned",
    "decayed_events": "recency-weighted {noun}s",
    "decayed_total": "recency-weighted total",
}
_BEYOND_LEVELS_REASON = "its rank is beyond levels, so it only counts for is_outlier"


def list_features(options: Options, models: Models) -> pa.Table:
    """Return one row per source column."""
    build_columns = _describe_object_columns if models[0].featurizer else _describe_row_columns
    return build_model_listing(FEATURES_SCHEMA, models, build_columns)


def _describe_row_columns(model: Model) -> dict[str, Any]:
    """Return the output columns for a model of rows, in which each source column is one feature."""
    columns, weights = model.schema.columns, compute_effective_weights(model)
    return {
        "name": [column.name for column in columns],
        "role": [model.get_column_role(column) for column in columns],
        "reason": [_get_reason(model, column, weights) for column in columns],
        "transform": [_describe_transform(model, column) for column in columns],
        "weight": [round(weights.get(column.name, 0.0), 9) for column in columns],
        "missing": [_get_null_count(model, column) for column in columns],
        "type": [column.sql_type for column in columns],
        "encoder": [_format_encoder(column) for column in columns],
    }


def _format_encoder(column: Column) -> str | None:
    """Return the encoder of `column` as the option `encoders` spells it, or None if the fit did not read it."""
    return None if column.role == "ignored" else get_encoder(column).format_spec()


def _get_reason(model: Model, column: Column, effective_weights: dict[str, float]) -> str | None:
    """Return the reason of `column`. Only a method that ranks columns sets the weight of a used column to 0."""
    if model.get_column_weight(column) and not effective_weights[column.name]:
        return _BEYOND_LEVELS_REASON
    return model.get_column_reason(column)


def _describe_transform(model: Model, column: Column) -> str | None:
    """Return how `column` is encoded and scaled, or None if it is not used."""
    if not model.get_column_weight(column):
        return None
    if column.role == "categorical":
        index = model.schema.get_position(column)
        category_count = len(model.summary.vocabulary.values[index])
        return f"{category_count} categories" + (" and the rare ones" if model.scaler.has_rare[index] else "")
    if not column.is_scaled:
        return "none"
    if column.width > 1:
        return f"one scale for {column.width} numbers"
    return "asinh, then z-score" if model.scaler.asinh_scale[model.schema.get_slice(column)].any() else "z-score"


def _get_null_count(model: Model, column: Column) -> int | None:
    """Return the number of rows with no value in `column`, or None if the fit did not read it."""
    schema, null_counts = model.schema, model.summary.null_counts
    if column.role == "numeric":
        return int(null_counts[schema.get_slice(column)].min(initial=model.summary.n_rows))
    return int(null_counts[schema.n_dimensions + schema.get_position(column)]) if column.role == "categorical" else None


def _describe_object_columns(model: Model) -> dict[str, Any]:
    """Return the output columns for a model of objects, with the features grouped by source column."""
    featurizer, weights = model.require_featurizer(), compute_effective_weights(model)
    records = [_describe_object_column(model, column_featurizer, weights) for column_featurizer in featurizer.columns]
    # The row count, which is the last feature, has no source column. It is reported under the first id column.
    id_record = next(record for record in records if record["name"].lower() == model.options.object_id[0].lower())
    id_record["missing"] = featurizer.row_counts.n_without_id
    count_weight = weights.get(model.schema.columns[-1].name, 0.0)
    counted = "rows"
    if events := featurizer.events:
        count_weight, counted = weights.get(events.features[0].name, 0.0), f"{events.noun}s"
    if count_weight and not model.options.method_spec.needs_object_rows:
        id_record["reason"] += f"; the number of its {counted} counts, with weight {count_weight:.2g}"
    return {name: [record[name] for record in records] for name in records[0]}


def _describe_object_column(
    model: Model, column_featurizer: ColumnFeaturizer, feature_weights: dict[str, float]
) -> dict[str, Any]:
    """Return the output row of one source column. Its weight is the sum over its features."""
    column = column_featurizer.column
    features = [column_featurizer.build_feature(statistic) for statistic in column_featurizer.statistic_weights]
    events = model.require_featurizer().events
    if events and features:
        features += [feature for feature in events.features if feature.source_column == column.name]
    used_features = [feature for feature in features if feature_weights.get(feature.name)]
    reason, weight = column.reason, sum(feature_weights[feature.name] for feature in used_features)
    date = np.datetime64(int(column_featurizer.as_of or 0), "s").astype("datetime64[D]")
    transform = ", ".join(
        _STATISTIC_DESCRIPTIONS[str(feature.statistic)].format(
            width=feature.width, date=str(date), noun=events and events.noun
        )
        for feature in used_features
    )
    if model.options.method_spec.needs_object_rows and features:
        column_weights: dict[str, float] = model.clustering.column_weights  # type: ignore[attr-defined]
        weight, transform = column_weights.get(column.name, 0.0), "compared value by value"
        reason = None if weight else reason
    if features and not weight and not explains_object_weight(reason):
        reason = _get_unused_reason(model, column, features)
    return {
        "name": column.name,
        "role": column.role if weight else "ignored",
        "reason": reason,
        "transform": transform if weight else None,
        "weight": round(weight, 9),
        "missing": model.require_featurizer().row_counts.null_counts.get(column.name, 0) if features else None,
        "type": column.sql_type,
        "encoder": _format_encoder(column),
    }


def _get_unused_reason(model: Model, column: Column, features: list[Column]) -> str:
    """Return why none of the `features` of the source `column` has an effective weight."""
    if not column.weight:
        return ColumnReason.ZERO_WEIGHT
    if model.options.method_spec.ranks_columns and any(map(model.get_column_weight, features)):
        return _BEYOND_LEVELS_REASON
    return model.scaler.reasons.get(features[0].name) or ColumnReason.SAME_IN_EVERY_OBJECT


def compute_effective_weights(model: Model) -> dict[str, float]:
    """Return the weight of each numeric and categorical column by name, after the method's own reweighting.

    A column with several dimensions has the sum of their weights. A method that compares object rows does not use
    these weights; its clustering has `column_weights` instead.
    """
    schema, scaler = model.schema, model.scaler
    weights = np.append(scaler.numeric_weight, scaler.categorical_weight)
    used_indices = np.append(scaler.used_dimensions, schema.n_dimensions + scaler.used_categorical)
    if EFFECTIVE_WEIGHTS in model.history:
        weights[used_indices] = model.history[EFFECTIVE_WEIGHTS]
    elif model.options.method_spec.reweights_columns:
        method = cast(ReweightingMethod, get_method(model.options.method_name))
        weights[used_indices] = method.recover_effective_weights(model)
    numeric_weights = sum_runs(weights[: schema.n_dimensions], schema.offsets)
    column_weights = np.append(numeric_weights, weights[schema.n_dimensions :])
    column_names = [column.name for column in schema.numeric + schema.categorical]
    return dict(zip(column_names, column_weights.tolist(), strict=True))


CALLS = (
    Call(
        name="features",
        arguments=("model",),
        summary="One row for each source column: how it is used, or why it is not.",
        example="FROM mixclust.features('segments')",
        schema=FEATURES_SCHEMA,
        function=list_features,
    ),
)
