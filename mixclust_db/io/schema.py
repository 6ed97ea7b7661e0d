"""Derive a model's feature schema from a source's column names and types, the options, and the first rows."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

import pyarrow as pa

from mixclust_db import limits
from mixclust_db.encoders.base import SourceColumn
from mixclust_db.encoders.registry import create_feature_column, declare_feature_column, get_encoder, infer_columns
from mixclust_db.encoders.sample import ValueSample
from mixclust_db.encoders.structs import append_struct_fields, iter_fields
from mixclust_db.engine.schema import Column, ColumnReason, FeatureSchema
from mixclust_db.engine.utils.arrays import Int64Array
from mixclust_db.errors import MixclustError, OptionReference, format_suggestion
from mixclust_db.options import Options

RESERVED_PREFIX = "_mixclust_"
MAX_REASONS_SHOWN = 4
# Python lowercases a final Σ to ς and İ to i with a combining dot. DuckDB gives σ and i.
_LOWERCASE_CORRECTIONS = str.maketrans({"ς": "σ", "\N{COMBINING DOT ABOVE}": None})


class SourceSchema:
    """The columns of a source, given as (name, SQL type). A lookup prefers the exact name, and then ignores case.

    A lookup also finds the fields of structs, which are in `columns_and_fields` but not in `columns`.
    """

    def __init__(self, columns: Iterable[tuple[str, str]]) -> None:
        self.columns = tuple(SourceColumn(*column) for column in columns)
        self.columns_and_fields = tuple(item for column in self.columns for item in (column, *iter_fields(column)))
        self._by_name = {column.name.lower(): column for column in self.columns_and_fields}
        self._by_name.update({column.name: column for column in (*self.columns_and_fields, *self.columns)})

    def get(self, name: str) -> SourceColumn | None:
        """Return the column `name`, or None if there is none."""
        return self._by_name.get(name) or self._by_name.get(name.lower())

    def find(self, name: str, required_by: str) -> SourceColumn:
        """Return the column `name`, or raise an error that starts with `required_by`, such as "exclude names"."""
        column = self.get(name)
        if column is None:
            hint = format_suggestion(name, (known.name for known in self.columns_and_fields), "source's columns")
            raise MixclustError(f"{required_by} the column '{name}', which the source does not have. {hint}")
        return column

    def find_inputs(self, column: Column) -> list[SourceColumn]:
        """Return the source columns that the feature `column` is computed from. Raises if one is missing."""
        return [self.find(name, "The model needs") for name in column.input_names]

    def has_inputs(self, column: Column) -> bool:
        """Return whether the source has every column that the feature `column` is computed from."""
        return all(map(self.get, column.input_names))

    def resolve_names(self, names: Iterable[str], option: str) -> list[str]:
        """Return the source's spelling of the column `names` that `option` lists."""
        return [self.find(name, f"{option} names").name for name in names]

    def check_names_unused(self, output_names: Sequence[str]) -> None:
        """Raise if the source already has a column with one of `output_names`."""
        for name in output_names:
            if self.get(name):
                raise MixclustError(
                    t"The source already has a column named '{name}'; "
                    t"add {OptionReference('prefix', 'seg_')} to rename the new columns, or select others in outputs."
                )


def parse_schema(description: pa.Table) -> SourceSchema:
    """Return the schema in `description`, which has the `name` and the `type` of each source column."""
    names = description["name"].to_pylist()
    for name in names:
        if name.lower().startswith(RESERVED_PREFIX):
            raise MixclustError(f"The column name '{name}' starts with a reserved prefix; rename the column.")
    check_distinct_names(names)
    return SourceSchema(zip(names, description["type"].to_pylist(), strict=True))


def normalize_name(name: str) -> str:
    """Return `name` in lower case, exactly as DuckDB's `lower` does."""
    return name.lower().translate(_LOWERCASE_CORRECTIONS)


def check_distinct_names(names: Iterable[str]) -> None:
    """Raise if two `names` differ only in case. DuckDB renames duplicates, but only by ASCII case; others do not."""
    for name, count in Counter(map(normalize_name, names)).items():
        if count > 1:
            raise MixclustError(
                f"The source has {count} columns named '{name}', ignoring letter case; rename or drop all but one."
            )


def build_feature_schema(source_schema: SourceSchema, options: Options) -> FeatureSchema:
    """Return a feature column for every source column, with the role that its name, its type and `options` imply.

    Raises:
        MixclustError: If `options` name a missing or unusable column, or leave no column or too many.
    """
    if len(source_schema.columns_and_fields) > len(source_schema.columns):
        check_distinct_names(source.name for source in source_schema.columns_and_fields)
    include = set(source_schema.resolve_names(options.include, "include"))
    exclude = set(source_schema.resolve_names(options.exclude, "exclude"))
    declaring_options = _find_declaring_options(source_schema, options)
    declared_encoders = options.declared_encoders
    reserved = _find_reserved_columns(source_schema, options)
    if conflicts := include & exclude:
        raise MixclustError(f"'{min(conflicts)}' is in both include and exclude; remove it from one of them.")

    columns = []
    for source in source_schema.columns_and_fields:
        names = set(accumulate(source.path, "{}.{}".format))  # An option that names a struct applies to its fields.
        if option := declaring_options.get(source.name):
            column = declare_feature_column(source, declared_encoders[source.name.lower()], option)
        else:
            column = create_feature_column(source)
        is_included = not include.isdisjoint(names)
        reason = reserved.get(source.path[0]) or reserved.get(source.name)
        if reason is None and not exclude.isdisjoint(names):
            reason = ColumnReason.EXCLUDED
        if reason is None and source.is_struct:
            reason = ColumnReason.STRUCT
        if reason is None and include and not is_included:
            reason = ColumnReason.NOT_INCLUDED
        if reason is not None:
            column = replace(column, role="ignored", unit=source.unit, reason=reason, encoder=None)
        elif column.role == "ignored" and source.name in include:
            raise MixclustError(f"include names '{source.name}', but {column.reason}; cast it to a number or text.")
        if reason is not None and option:
            raise MixclustError(f"{option} names '{source.name}', but {column.reason}.")
        columns.append(replace(column, is_forced=is_included and column.role != "ignored", is_scaled=options.scale))

    # With object_id, `weights` may name features of objects, so the featurizer applies it.
    if not options.object_id:
        columns = _apply_weights(columns, source_schema, options)
    feature_schema = FeatureSchema(tuple(columns))
    _check_usable_column(feature_schema)
    check_width(feature_schema)
    return feature_schema


def infer_encoders(
    feature_schema: FeatureSchema,
    chunks: Sequence[pa.StructArray],
    options: Options,
    object_indices: Int64Array | None = None,
) -> FeatureSchema:
    """Return `feature_schema` with the list widths and the encoders that `chunks`, the first batch, imply."""
    measured = infer_list_widths(feature_schema, chunks)
    chunks = append_used_fields(feature_schema, chunks)
    inferred = FeatureSchema(infer_columns(measured.columns, ValueSample(chunks, options, object_indices)))
    check_width(inferred)
    return inferred


def infer_list_widths(feature_schema: FeatureSchema, chunks: Sequence[pa.StructArray]) -> FeatureSchema:
    """Return `feature_schema` with the widths that `chunks` imply, or the same object if none changes."""
    chunks = append_used_fields(feature_schema, chunks)
    columns = tuple(
        get_encoder(column).measure_column(column, chunks) if column.role == "numeric" else column
        for column in feature_schema.columns
    )
    if all(new is old for new, old in zip(columns, feature_schema.columns, strict=True)):
        return feature_schema
    measured = FeatureSchema(columns)
    check_width(measured)
    return measured


def append_used_fields(feature_schema: FeatureSchema, chunks: Sequence[pa.StructArray]) -> Sequence[pa.StructArray]:
    """Return `chunks` with the fields of structs as columns, if `feature_schema` uses any."""
    has_struct = any(column.reason == ColumnReason.STRUCT for column in feature_schema.columns)
    return [*map(append_struct_fields, chunks)] if has_struct else chunks


def check_width(feature_schema: FeatureSchema) -> None:
    """Raise if a row of `feature_schema` has more than `limits.MAX_DIMENSIONS` values."""
    if feature_schema.width > limits.MAX_DIMENSIONS:
        raise MixclustError(
            f"The source has {feature_schema.width:,} columns, counting each number of a list, and the limit is "
            f"{limits.MAX_DIMENSIONS:,}; choose among them with include or exclude."
        )


def _find_declaring_options(source_schema: SourceSchema, options: Options) -> dict[str, str]:
    """Return "categorical" or "encoders" for each column whose encoder that option declares, by name."""
    categorical = source_schema.resolve_names(options.categorical, "categorical")
    encoders = source_schema.resolve_names(options.encoders or (), "encoders")
    for name in encoders:
        if name in categorical and name.lower() not in options.categorical_names:
            raise MixclustError(f"'{name}' is in both categorical and encoders; remove it from one of them.")
    return dict.fromkeys(categorical, "categorical") | dict.fromkeys(encoders, "encoders")


def _find_reserved_columns(source_schema: SourceSchema, options: Options) -> dict[str, ColumnReason]:
    """Return the reason for each column that `options` give another purpose than being a feature, by name."""
    for name in (*options.partition_by, *options.object_id):
        if (source := source_schema.get(name)) and len(source.path) > 1:
            raise MixclustError(
                f"partition_by and object_id cannot name '{name}', which is a field of a struct; "
                "select it as a column of its own."
            )
    reasons = {
        **dict.fromkeys(source_schema.resolve_names(options.partition_by, "partition_by"), ColumnReason.PARTITION_KEY),
        **dict.fromkeys(source_schema.resolve_names(options.object_id, "object_id"), ColumnReason.OBJECT_ID),
    }
    if options.row_weight is not None:
        column = source_schema.find(options.row_weight, "row_weight names")
        if not column.is_number:
            raise MixclustError(f"row_weight must name a column of numbers, but '{column.name}' is {column.sql_type}.")
        reasons[column.name] = ColumnReason.ROW_WEIGHT
    return reasons


def _apply_weights(columns: Sequence[Column], source_schema: SourceSchema, options: Options) -> list[Column]:
    """Return `columns` with their weights from the option `weights`."""
    weights = options.weights or {}
    weight_by_name = dict(zip(source_schema.resolve_names(weights, "weights"), weights.values(), strict=True))
    for column in columns:
        if column.role == "ignored" and weight_by_name.get(column.name):
            raise MixclustError(f"weights names '{column.name}', but {column.reason}.")
    return [replace(column, weight=weight_by_name.get(column.name, 1.0)) for column in columns]


def _check_usable_column(feature_schema: FeatureSchema) -> None:
    """Raise if every column is ignored or has weight 0."""
    if any(column.role != "ignored" and column.weight for column in feature_schema.columns):
        return
    reasons = "; ".join(
        f"'{column.name}': {column.reason or ColumnReason.ZERO_WEIGHT}"
        for column in feature_schema.columns[:MAX_REASONS_SHOWN]
    )
    raise MixclustError(f"The source has no usable column ({reasons}); it needs numbers, text, booleans or dates.")
