"""The variables that the conditions of `rules` compare: source columns as they are, or aggregates of objects."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mixclust_db.encoders.arrow_decoding import decode_numbers
from mixclust_db.encoders.base import SourceColumn
from mixclust_db.encoders.structs import append_struct_fields
from mixclust_db.encoders.terms import TermEncoder
from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.explain.attributes import Attribute, list_attributes, list_used_attributes
from mixclust_db.engine.explain.formatting import format_category
from mixclust_db.engine.model import Model, Models
from mixclust_db.engine.objects.events import DECAYED_STATISTICS
from mixclust_db.engine.schema import SECONDS_PER_DAY, Column, FeatureSchema
from mixclust_db.engine.utils.arrays import Float64Array, compute_offsets
from mixclust_db.io.batch_reader import Chunks
from mixclust_db.io.schema import SourceSchema
from mixclust_db.io.scorer import get_used_columns
from mixclust_db.io.unclipped_reader import UnclippedReader

PARTITION_COLUMN = "partition"  # In the query of the aggregates.
MAX_NAME_BYTES = 56  # PostgreSQL allows 63, and a duplicate name or a theme gets a suffix.
MIN_THEME_LENGTH = 1e-6  # Above the rounding error of a mean.
THEME_DECIMALS = 3  # A direction is rounded for the query, which changes a projection by less than 0.002.
_AGGREGATE_TITLES = {
    "mean": "mean {}",
    "newest": "days since last {}",
    "oldest": "days since first {}",
    "event_gap": "days between {}s",
}


@dataclass(frozen=True)
class Variable:
    """One number or category of each row or object."""

    source: SourceColumn  # The source's column, or for objects the column in the query of the aggregates.
    title: str  # The name in English words.
    column: Column  # For rows, `source` as SQL compares it, or its terms. For objects, a feature of the model.
    index: int = 0  # The dimension within `column`.
    categories: tuple[str, ...] = ()  # The categories that a condition may name, in the order of their codes.
    has_missing: bool = False  # Whether the sample has a missing value.
    # For an aggregate, the decimals to which it is rounded, so that the order of addition decides no comparison.
    decimals: int | None = None
    direction: tuple[float, ...] = ()  # For an item embedding, the unit vector onto which it is projected.

    @property
    def is_nullable(self) -> bool:
        """Whether it can be NULL. A count cannot, and the query gives 0 for a total, share or theme of no values."""
        return not (
            self.is_share or self.column.statistic in ("count", "events", "total", "items", *DECAYED_STATISTICS)
        )

    @property
    def divisor(self) -> float:
        """The feature's value for 1 of the variable. The time between events is compared in days, not seconds."""
        return SECONDS_PER_DAY if self.column.statistic == "event_gap" else 1

    @property
    def is_share(self) -> bool:
        """Whether it is a share within an object, such as that of its rows with one category."""
        return self.column.statistic in ("shares", "return_share") or (
            self.column.statistic == "mean" and isinstance(self.column.encoder, TermEncoder)
        )

    @property
    def term(self) -> str | None:
        """The set item or word whose presence in a row it marks, or None if it is another kind of variable."""
        encoder = self.column.encoder
        return encoder.terms[self.index] if isinstance(encoder, TermEncoder) and not self.column.statistic else None


def list_row_variables(models: Models, source_schema: SourceSchema) -> list[Variable]:
    """Return a variable for each source column, element of a list of numbers, set item or word that affects a label."""
    used_names = get_used_columns(models)
    variables: dict[tuple[str, int], Variable] = {}
    for feature in models[0].schema.columns:
        for source in source_schema.find_inputs(feature) if feature.name in used_names else ():
            if column := _build_plain_column(source, feature):
                for index in range(column.width):
                    title = f"{source.name}[{index + 1}]" if column.is_vector and not column.encoder else source.name
                    variables.setdefault((source.name, index), Variable(source, title, column, index))
    return [variables[key] for key in sorted(variables)]  # The order breaks ties, so it is not the source's.


def _build_plain_column(source: SourceColumn, feature: Column) -> Column | None:
    """Return the column that reads `source`, an input of `feature`, as SQL compares it, or None if SQL cannot."""
    if isinstance(feature.encoder, TermEncoder):
        return feature
    if source.unit == "text" or (source.is_number and feature.role == "categorical"):
        return Column(source.name, source.sql_type, "categorical", source.unit, collation="exact")
    if source.is_number or source.is_temporal:
        return Column(source.name, source.sql_type, "numeric", source.unit)
    if source.is_vector and feature.is_vector:
        return Column(source.name, source.sql_type, "numeric", source.unit, width=feature.width)
    return None


def list_object_variables(models: Models, id_names: Sequence[str]) -> list[Variable]:
    """Return a variable for each aggregate that affects a label, with a name that is unique among them and the ids."""
    attributes = {attribute.column.name: attribute for model in models for attribute in list_used_attributes(model)}
    used_names = {PARTITION_COLUMN, *map(str.lower, id_names)}
    variables = []
    for _, attribute in sorted(attributes.items()):
        for index, title, words in _iter_aggregate_names(attribute):
            stem = "_".join(re.findall(r"[^\W_]+", words.lower())).encode()[:MAX_NAME_BYTES].decode(errors="ignore")
            name, suffix = stem, 1
            while name in used_names:
                suffix += 1
                name = f"{stem}_{suffix}"
            used_names.add(name)
            variables.append(Variable(SourceColumn(name, "DOUBLE"), title, attribute.column, index))
    return variables


def _iter_aggregate_names(attribute: Attribute) -> Iterator[tuple[int, str, str]]:
    """Yield the dimension, the title and the words of the name for each number of `attribute`."""
    column, source_name = attribute.column, attribute.source_name
    if attribute.kind == "categorical":
        for index, category in enumerate(attribute.categories[:-1]):
            yield index, f"share of {source_name} {format_category(category)}", f"{source_name} {category} share"
        return
    template = _AGGREGATE_TITLES.get(column.statistic or "")
    title = template.format(attribute.event_noun or source_name) if template else attribute.title
    title += f" in units of {column.unit_size:g}" if column.unit_size != 1 else ""
    if attribute.item_formatter:  # `list_theme_variables` expands it.
        yield 0, title, f"{source_name} theme"
        return
    if attribute.kind == "vector":
        terms = column.encoder.terms if isinstance(column.encoder, TermEncoder) else ()
        for index in range(column.width):
            label = f"share of {source_name} with {terms[index]}" if terms else f"{title}[{index + 1}]"
            yield index, label, label
        return
    title += " in seconds" if column.is_temporal and column.statistic != "event_gap" else ""
    yield 0, title, column.name if column.statistic == "count" else title


def list_theme_variables(variable: Variable, model: Model, max_count: int) -> list[Variable]:
    """Return the projections of the item embedding `variable` onto the themes of the `max_count` largest clusters.

    A tree needs fewer splits on these directions than on the axes of the embedding.
    """
    attribute = next(attribute for attribute in list_attributes(model) if attribute.column == variable.column)
    differences = model.clusters.mean[:, attribute.span] - model.summary.overall.mean[0, attribute.span]
    variables = []
    for label in np.argsort(-model.clusters.n, kind="stable")[:max_count].tolist():
        if (length := np.linalg.norm(differences[label])) > MIN_THEME_LENGTH:
            direction = (differences[label] / length).round(THEME_DECIMALS)
            items = attribute.formatter.format_encoded(model.clusters.mean[label, attribute.span])
            source = SourceColumn(f"{variable.source.name}_{model.ids[label]}", "DOUBLE")
            title = f"{variable.title} theme {model.ids[label]} ({items})"
            variables.append(replace(variable, source=source, title=title, direction=tuple(direction.tolist())))
    return variables


def add_decimals(variable: Variable, sample_values: Float64Array) -> Variable:
    """Return the aggregate `variable` rounded to 9 digits at its median magnitude, far above the error of a sum."""
    magnitudes = np.abs(sample_values[np.isfinite(sample_values) & (sample_values != 0)])
    exponent = int(np.floor(np.log10(np.median(magnitudes)))) if len(magnitudes) else 0
    return replace(variable, decimals=None if variable.column.is_integer else 8 - exponent)


class PlainColumnReader:
    """Reads the source columns of some variables of rows.

    Unlike the features of a model, infinity is a number, and so is NaN, which SQL orders above all others.
    """

    def __init__(self, variables: Sequence[Variable], source_schema: SourceSchema, row_weight: str | None) -> None:
        self.schema = FeatureSchema(tuple(dict.fromkeys(variable.column for variable in variables)))
        self._reader = UnclippedReader(self.schema, source_schema, row_weight=row_weight)

    def read(self, chunks: Chunks) -> RowBatch:
        """Return the columns of `schema` and the row weights of `chunks`."""
        rows = self._reader.read(chunks)
        for column in self.schema.numeric:
            numbers = rows.numbers[self.schema.get_slice(column)]
            if not (column.is_integer or column.encoder) and (missing_count := np.count_nonzero(np.isnan(numbers))):
                arrays = [append_struct_fields(chunk).field(column.name) for chunk in chunks]
                if missing_count > column.width * sum(array.null_count for array in arrays):
                    _restore_non_finite(pa.concat_arrays(arrays), column, numbers)
        return rows


def _restore_non_finite(values: pa.Array, column: Column, numbers: Float64Array) -> None:
    """Write an infinity to `numbers` (width, n) wherever `values` holds one, or holds NaN."""
    sizes = pc.list_value_length(values).fill_null(0).to_numpy() if column.is_vector else np.ones(len(values), np.int64)
    elements = values.flatten() if column.is_vector else values
    positions = np.flatnonzero(np.isnan(decode_numbers(elements)) & elements.is_valid().to_numpy(zero_copy_only=False))
    non_finite = elements.take(positions)
    if column.is_date:
        non_finite = non_finite.view(pa.int32() if non_finite.type.bit_width == 32 else pa.int64())
    offsets = compute_offsets(sizes)
    rows = offsets.searchsorted(positions, side="right") - 1
    indices, infinities = positions - offsets[rows], np.where(non_finite.to_numpy() < 0, -np.inf, np.inf)
    is_read = indices < column.width
    numbers[indices[is_read], rows[is_read]] = infinities[is_read]
