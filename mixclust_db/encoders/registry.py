"""The list of column encoders, and the functions that select one for a column."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from mixclust_db.encoders.base import ColumnEncoder, SourceColumn
from mixclust_db.encoders.categorical import CategoricalEncoder
from mixclust_db.encoders.code import CodeEncoder
from mixclust_db.encoders.cosine import CosineEncoder
from mixclust_db.encoders.cyclic import CyclicEncoder
from mixclust_db.encoders.flag import FlagEncoder
from mixclust_db.encoders.location import LocationEncoder
from mixclust_db.encoders.numeric import NumericEncoder
from mixclust_db.encoders.one_hot import OneHotEncoder
from mixclust_db.encoders.ordinal import OrdinalEncoder
from mixclust_db.encoders.rescaled import RescaledEncoder, RescaledVectorEncoder
from mixclust_db.encoders.sample import ValueSample
from mixclust_db.encoders.sentinel import DateSentinelEncoder, SentinelEncoder
from mixclust_db.encoders.sets import SetEncoder
from mixclust_db.encoders.temporal import DateEncoder, IntervalEncoder, TimeEncoder
from mixclust_db.encoders.text import TextEncoder
from mixclust_db.encoders.vector import VectorEncoder
from mixclust_db.engine.schema import Column, ColumnReason, Unit
from mixclust_db.errors import MixclustError, format_suggestion
from mixclust_db.options import MAX_SHOWN_VALUE_LENGTH, EncoderSpec

# In order of precedence: the first encoder that claims a column gets it. Add a new one above CategoricalEncoder.
ENCODERS: list[type[ColumnEncoder]] = [
    CodeEncoder,
    FlagEncoder,
    OneHotEncoder,
    OrdinalEncoder,
    RescaledEncoder,
    RescaledVectorEncoder,
    LocationEncoder,
    CyclicEncoder,
    CosineEncoder,
    SetEncoder,
    TextEncoder,
    SentinelEncoder,
    DateSentinelEncoder,
    CategoricalEncoder,
    NumericEncoder,
    DateEncoder,
    TimeEncoder,
    IntervalEncoder,
    VectorEncoder,
]

# The encoders of the columns whose `encoder` is None, as in every format 1 model.
_DEFAULT_CATEGORICAL_ENCODER = CategoricalEncoder()
_DEFAULT_NUMERIC_ENCODERS: dict[Unit, ColumnEncoder] = {
    unit: encoder
    for encoder in (NumericEncoder(), DateEncoder(), TimeEncoder(), IntervalEncoder(), VectorEncoder())
    for unit in encoder.input_units
}


def get_encoder(column: Column) -> ColumnEncoder:
    """Return the encoder of `column`. An ignored column, such as a partition key, is read as a category."""
    if column.encoder is not None:
        return cast(ColumnEncoder, column.encoder)
    return _DEFAULT_NUMERIC_ENCODERS[column.unit] if column.role == "numeric" else _DEFAULT_CATEGORICAL_ENCODER


def create_feature_column(source: SourceColumn) -> Column:
    """Return the feature column that the name and type of `source` imply, which is ignored if no encoder reads it."""
    for encoder_class in ENCODERS:
        if column := encoder_class.create_column(source):
            return column
    reason = ColumnReason.UNSUPPORTED_TYPE.format(sql_type=source.shown_type)
    return Column(source.name, source.sql_type, "ignored", source.unit, reason)


def declare_feature_column(source: SourceColumn, spec: EncoderSpec, option: str) -> Column:
    """Return the feature column of `source` with the encoder `spec`, which the option named `option` declares.

    Raises:
        MixclustError: If the keyword is unknown, the encoder cannot read the column's type, or the argument is invalid.
    """
    choices = {
        example.partition("(")[0]: (encoder_class, example)
        for encoder_class in ENCODERS
        for example in encoder_class.spec_examples
    }
    if spec.keyword not in choices:
        hint = format_suggestion(spec.keyword, sorted(choices), "encoders")
        raise MixclustError(
            f"{option} gives '{source.name}' the encoder '{spec.keyword}', which does not exist. {hint}"
        )
    encoder_class, example = choices[spec.keyword]
    if not encoder_class.can_read(source):
        raise MixclustError(
            f"{option} names '{source.name}', but its type, {source.shown_type}, cannot be read as {spec.keyword}; "
            "cast the column."
        )
    try:
        column = encoder_class.declare_column(source, spec)
    except ValueError as error:
        raise MixclustError(
            f"{option} gives '{source.name}' the encoder '{str(spec)[:MAX_SHOWN_VALUE_LENGTH]}', but {spec.keyword} "
            f"takes {error}, as in '{example}'."
        ) from None
    return replace(column, reason=ColumnReason.DECLARED) if option == "encoders" else column


def infer_columns(columns: Sequence[Column], sample: ValueSample) -> tuple[Column, ...]:
    """Return `columns` after each encoder in turn has claimed those that `sample` shows to be of its kind."""
    for encoder_class in ENCODERS:
        columns = encoder_class.infer_columns(columns, sample)
    return tuple(columns)


def is_supported_type(source: SourceColumn) -> bool:
    """Return whether any encoder can read `source`."""
    return any(encoder_class.can_read(source) for encoder_class in ENCODERS)


def serialize_encoder(column: Column) -> dict[str, Any]:
    """Return the stored keys for the encoder of `column`. A default encoder has none."""
    if column.encoder is None:
        return {}
    encoder = get_encoder(column)
    return {"encoder": {"name": encoder.name, "parameters": encoder.get_parameters(), "inputs": column.inputs}}


def restore_encoder(details: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of `Column` that `serialize_encoder` wrote into a column's stored `details`."""
    stored = details.get("encoder")
    if stored is None:
        return {}
    for encoder_class in ENCODERS:
        if encoder_class.name == stored["name"]:
            return {"encoder": encoder_class.from_parameters(stored["parameters"]), "inputs": tuple(stored["inputs"])}
    raise MixclustError(
        f"The model reads the column '{details['name']}' with the encoder '{stored['name']}', which this version of "
        "mixclust does not have; upgrade mixclust."
    )
