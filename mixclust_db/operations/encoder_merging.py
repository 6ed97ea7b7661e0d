"""Find one encoder for a column whose fits inferred different ones, and convert the models' summaries to it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mixclust_db.encoders.base import ColumnEncoder, get_fitted_source
from mixclust_db.encoders.categorical import has_default_categories
from mixclust_db.encoders.cyclic import CyclicEncoder
from mixclust_db.encoders.flag import FALSE, TRUE, FlagEncoder
from mixclust_db.encoders.location import LocationEncoder
from mixclust_db.encoders.ordinal import MAX_UNKNOWN_SHARE, OrdinalEncoder
from mixclust_db.encoders.revision import find_category_numbers
from mixclust_db.encoders.sentinel import SentinelEncoder, add_sentinels, can_hold_sentinels, mask_sentinels
from mixclust_db.encoders.terms import MAX_TERM_COUNT, TermEncoder
from mixclust_db.engine.cftree.category_conversion import convert_summary_categories
from mixclust_db.engine.cftree.merge import map_dimensions
from mixclust_db.engine.cftree.summary import ScanSummary
from mixclust_db.engine.model import Model, Models
from mixclust_db.engine.preprocessing.frequent_values import select_most_common
from mixclust_db.engine.preprocessing.scaler import fit_scalers
from mixclust_db.engine.preprocessing.vocabulary import Vocabulary
from mixclust_db.engine.schema import Column, FeatureSchema
from mixclust_db.engine.utils.folding import fold_string
from mixclust_db.io.validation import get_source_columns


class ColumnVersion(NamedTuple):
    """A source column in one model table."""

    column: Column
    models: Models

    @property
    def is_empty(self) -> bool:
        """Whether it is a column of rows that had no value, so that its encoder says nothing."""
        if self.models[0].featurizer:
            return False
        schema, column = self.models[0].schema, self.column
        if column.role == "numeric":
            dimensions = schema.get_slice(column)
            return all((model.summary.null_counts[dimensions] == model.summary.n_rows).all() for model in self.models)
        index = schema.n_dimensions + schema.get_position(column)
        return all(model.summary.null_counts[index] == model.summary.n_rows for model in self.models)


def merge_encoders(versions: Sequence[ColumnVersion]) -> Column | None:
    """Return a column to which `convert_encoders` can convert all `versions`, or None if there is none.

    The features of objects are aggregates, so there an encoder can change only if no row's feature does.
    """
    first, is_of_objects = versions[0].column, versions[0].models[0].featurizer is not None
    columns = [version.column for version in versions]
    encoders = [column.encoder for column in columns]
    if any(column.inputs != first.inputs for column in columns):
        return None
    if len(set(map(_get_equivalence_key, columns))) == 1:
        return first
    if is_of_objects and len(set(map(_is_checkbox, columns))) > 1:
        return None
    if all(column.role == "categorical" for column in columns) and (merged := _merge_categorical(columns)):
        return merged
    if all(can_hold_sentinels(column) or (_is_number_flag(column) and not is_of_objects) for column in columns):
        return _merge_quantities(versions)
    if is_of_objects:
        return None
    if all(isinstance(encoder, LocationEncoder) and encoder.radius for encoder in encoders):
        # The widest projection compresses the other models' positions least.
        return max(columns, key=lambda column: getattr(column.encoder, "radius", 0.0))
    if any(isinstance(encoder, OrdinalEncoder) for encoder in encoders):
        return _merge_ordinals(versions)
    term_encoders = [encoder for encoder in encoders if isinstance(encoder, TermEncoder)]
    if len(term_encoders) == len(encoders) and len({replace(encoder, terms=()) for encoder in term_encoders}) == 1:
        terms = _select_terms(versions, term_encoders)
        return replace(first, encoder=replace(term_encoders[0], terms=terms), width=len(terms))
    return None


def _get_equivalence_key(column: Column) -> object:
    """Return a key that is equal for columns whose encoders differ at most in how they format the features."""
    match column.encoder:
        case CyclicEncoder(period=period):
            return "cyclic", period
        case OrdinalEncoder(levels=levels):
            return "ordinal", tuple(map(fold_string, levels))
    return column.role, column.encoder


def _merge_categorical(columns: Sequence[Column]) -> Column | None:
    """Return the column for flags in several spellings, or for flags beside categories with further values."""
    flags = [column.encoder for column in columns if isinstance(column.encoder, FlagEncoder)]
    plain = [column for column in columns if has_default_categories(column)]
    if len(flags) + len(plain) < len(columns):
        return None
    if plain:
        return None if any(flag.sentinels for flag in flags) else plain[0]
    column = min(columns, key=_is_checkbox)  # Rows that have only one of a flag's values look like a checkbox.
    target = column.encoder
    assert isinstance(target, FlagEncoder)
    for flag in flags:
        states = target.decode_states(pa.array(flag.spellings)).tolist()
        has_same_states = states[TRUE] == TRUE if flag.is_checkbox != target.is_checkbox else states == [FALSE, TRUE]
        if flag.numbers != target.numbers or not has_same_states:
            return None
    sentinels = tuple(sorted({sentinel for flag in flags for sentinel in flag.sentinels}))
    return replace(column, encoder=replace(target, sentinels=sentinels))


def _merge_ordinals(versions: Sequence[ColumnVersion]) -> Column | None:
    """Return the column for parts of one scale, of which those with few levels were fitted as categories."""
    ordinals, encoders = [], []
    categories: list[str] = []
    for column, models in versions:
        if isinstance(column.encoder, OrdinalEncoder):
            ordinals.append(column)
            encoders.append(column.encoder)
            continue
        if not has_default_categories(column):
            return None
        for summary in (model.summary for model in models):
            position, overall = summary.schema.get_position(column), summary.overall
            if overall.counts[0, summary.vocabulary.rare_slots[position]] > MAX_UNKNOWN_SHARE * overall.n[0]:
                return None
            categories += summary.vocabulary.values[position]
    encoder = OrdinalEncoder.merge_scales(encoders, categories)
    return replace(ordinals[0], encoder=encoder) if encoder else None


def _is_checkbox(column: Column) -> bool:
    return isinstance(column.encoder, FlagEncoder) and column.encoder.is_checkbox


def _is_number_flag(column: Column) -> bool:
    return isinstance(column.encoder, FlagEncoder) and get_fitted_source(column).is_number


def _get_sentinels(column: Column) -> tuple[float, ...]:
    return column.encoder.sentinels if isinstance(column.encoder, SentinelEncoder | FlagEncoder) else ()


def _merge_quantities(versions: Sequence[ColumnVersion]) -> Column | None:
    """Return a number with the sentinels of all `versions`, or None if one has a sentinel among its other values."""
    columns = [version.column for version in versions]
    first = next(filter(can_hold_sentinels, columns), columns[0])
    plain = replace(first, role="numeric", unit=get_fitted_source(first).unit, encoder=None, reason=None)
    merged = reduce(add_sentinels, map(_get_sentinels, columns), plain)
    for version in versions:
        low, high = _find_range(version)
        is_constant = low == high and not version.models[0].featurizer  # See `_remove_constant_sentinel`.
        if not is_constant and any(
            low <= value <= high for value in {*_get_sentinels(merged)} - {*_get_sentinels(version.column)}
        ):
            return None
    return merged


def _find_range(version: ColumnVersion) -> tuple[float, float]:
    """Return the lowest and highest value that the summaries of a numeric column show, or for objects their means."""
    column, values = version.column, []
    if isinstance(column.encoder, FlagEncoder):
        return column.encoder.numbers
    for model in version.models:
        leaves = model.summary.leaves
        for feature in model.schema.numeric:
            if feature == column or (feature.source_column, feature.statistic) == (column.name, "mean"):
                dimension = model.schema.get_slice(feature).start
                means = leaves.mean[leaves.non_null_weight[:, dimension] > 0, dimension]
                values += [*means, *model.summary.quantiles[dimension]] if len(means) else []
    return min(values, default=np.inf), max(values, default=-np.inf)


def _select_terms(versions: Sequence[ColumnVersion], encoders: Sequence[TermEncoder]) -> tuple[str, ...]:
    """Return the terms that are most frequent over all `versions`, sorted."""
    weights: Counter[str] = Counter()
    for (column, models), encoder in zip(versions, encoders, strict=True):
        for model in models:
            overall, dimensions = model.summary.overall, model.schema.get_slice(column)
            weights.update(
                dict(zip(encoder.terms, (overall.mean * overall.non_null_weight)[0, dimensions], strict=True))
            )
    return tuple(sorted(select_most_common(weights, MAX_TERM_COUNT)))


def convert_encoders(models: Models, target: FeatureSchema) -> Models:
    """Return `models` with summaries in the encoders of the source columns `target`, from `merge_encoders`.

    As with `align_categories`, which has to follow, the result is for its summaries only.
    """
    targets = {column.name.lower(): column for column in target.columns if column.role != "ignored"}
    changed = {}
    for column in get_source_columns(models[0]).columns:
        other = targets.get(column.name.lower())
        if other and column.role != "ignored" and other.encoder != column.encoder:
            changed[column.name] = replace(other, name=column.name)
            if has_default_categories(other):  # The labels of a flag are plain strings.
                changed[column.name] = replace(changed[column.name], sql_type="VARCHAR", collation="exact")
    return tuple(_convert_model(model, changed) for model in models) if changed else models


def _convert_model(model: Model, changed: dict[str, Column]) -> Model:
    """Return `model` with the source columns `changed`, by name."""

    def relabel_flag(column: Column, categories: tuple[str, ...]) -> tuple[str, ...]:
        old, new = column.encoder, changed.get(column.name, column).encoder
        if not isinstance(old, FlagEncoder):
            return categories
        labels = new.labels if isinstance(new, FlagEncoder) else old.spellings
        return tuple(map(dict(zip(old.labels, labels, strict=True)).get, categories, categories, strict=True))

    if model.featurizer:
        featurizers = (
            replace(old, column=changed.get(old.column.name, old.column), values=relabel_flag(old.column, old.values))
            for old in model.featurizer.columns
        )
        return replace(model, featurizer=replace(model.featurizer, columns=tuple(featurizers)))
    old = model.summary
    for column in filter(_is_checkbox, old.schema.categorical):
        if not _is_checkbox(changed.get(column.name, column)):
            old = _remove_unchecked_rows(old, column)
    values = map(relabel_flag, old.schema.categorical, old.vocabulary.values, strict=True)
    old = replace(old, vocabulary=Vocabulary(tuple(values)), leaf_sample=None)
    schema = FeatureSchema(tuple(changed.get(column.name, column) for column in old.schema.columns))
    numbers = find_category_numbers(old.schema, schema)
    for column, categories in zip(old.schema.categorical, old.vocabulary.values, strict=True):
        if isinstance(encoder := changed.get(column.name, column).encoder, OrdinalEncoder):
            positions = zip(categories, encoder.find_positions(categories).tolist(), strict=True)
            numbers[column.name] = {category: position for category, position in positions if position == position}
    summary = convert_summary_categories(old, schema, numbers)
    for column in old.schema.numeric:
        new_column = changed.get(column.name)
        if new_column and isinstance(column.encoder, TermEncoder):
            _fill_absent_terms(summary, old, column, new_column)
        elif new_column and isinstance(column.encoder, LocationEncoder | OrdinalEncoder):
            _project_variances(summary, old, column, new_column)
        elif new_column and isinstance(new_column.encoder, SentinelEncoder):
            _remove_constant_sentinel(summary, new_column)
    summary = replace(summary)  # Drops the cached sum of the leaf entries.
    return replace(model, summary=summary, scaler=fit_scalers(summary)[0])


def _remove_unchecked_rows(summary: ScanSummary, column: Column) -> ScanSummary:
    """Return `summary` with the unchecked rows of the checkbox `column` missing, as they were in the source."""
    assert isinstance(column.encoder, FlagEncoder)
    position, label, old = summary.schema.get_position(column), column.encoder.labels[FALSE], summary.vocabulary
    if label not in old.values[position]:
        return summary
    slot, values = old.offsets[position] + old.values[position].index(label), list(old.values)
    values[position] = tuple(value for value in values[position] if value != label)
    null_counts = summary.null_counts.copy()
    null_counts[summary.schema.n_dimensions + position] += np.rint(summary.row_counts.counts[:, slot].sum())
    summary = summary.map_leaves(lambda leaves: leaves._replace(counts=np.delete(leaves.counts, slot, axis=1)))
    return replace(summary, vocabulary=Vocabulary(tuple(values)), null_counts=null_counts)


def _remove_constant_sentinel(summary: ScanSummary, column: Column) -> None:
    """Make `column` missing in `summary`, in place, if its only value is one of its sentinels."""
    leaves, dimension = summary.leaves, summary.schema.get_slice(column).start
    means = leaves.mean[leaves.non_null_weight[:, dimension] > 0, dimension]
    if np.isnan(mask_sentinels(means, _get_sentinels(column), column.is_date)).all():
        for values in (leaves.non_null_weight, leaves.mean, leaves.deviation_sq, summary.row_counts.non_null_weight):
            values[:, dimension] = 0
        summary.null_counts[dimension] = summary.n_rows


def _fill_absent_terms(summary: ScanSummary, old: ScanSummary, column: Column, new_column: Column) -> None:
    """Set the terms that `old` lacks to 0 in `summary`, in place. They were too rare in its rows to be selected."""
    dimensions = np.arange(summary.schema.n_dimensions)[summary.schema.get_slice(new_column)]
    absent = np.setdiff1d(dimensions, map_dimensions(old.schema, summary.schema))
    old_dimension = old.schema.get_slice(column).start
    summary.leaves.non_null_weight[:, absent] = old.leaves.non_null_weight[:, [old_dimension]]
    summary.row_counts.non_null_weight[:, absent] = old.row_counts.non_null_weight[:, [old_dimension]]
    summary.null_counts[absent] = old.null_counts[old_dimension]


def _project_variances(summary: ScanSummary, old: ScanSummary, column: Column, new_column: Column) -> None:
    """Convert the deviations of positions in `summary` in place, by projecting one deviation along each old axis."""
    encoder, dimensions = new_column.encoder, summary.schema.get_slice(new_column)
    assert isinstance(encoder, ColumnEncoder)
    old_dimensions = old.schema.get_slice(column)
    means, deviations = old.leaves.mean[:, old_dimensions].T, np.sqrt(old.leaves.variance[:, old_dimensions]).T
    variances = np.zeros_like(means)
    for axis in np.eye(len(means)):
        low, high = (
            encoder.convert_means(means + sign * axis[:, None] * deviations, column.encoder) for sign in (-1, 1)
        )
        variances += ((high - low) / 2) ** 2
    summary.leaves.deviation_sq[:, dimensions] = variances.T * summary.leaves.non_null_weight[:, dimensions]
    summary.quantiles[dimensions] = np.sort(encoder.convert_means(old.quantiles[old_dimensions], column.encoder))
