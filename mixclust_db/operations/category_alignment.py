"""Convert the categories and partition keys of a model to the types and collations of another model's columns."""

from collections.abc import Sequence
from dataclasses import replace

from mixclust_db.encoders.categorical import convert_categories, has_default_categories
from mixclust_db.encoders.category_types import get_category_type
from mixclust_db.engine.cftree.merge import align_summary
from mixclust_db.engine.model import Model, Models, PartitionKey
from mixclust_db.engine.objects.featurizer import ColumnFeaturizer
from mixclust_db.engine.preprocessing.scaler import fit_scalers
from mixclust_db.engine.preprocessing.vocabulary import Vocabulary
from mixclust_db.engine.schema import Column, FeatureSchema
from mixclust_db.io.partitions import find_partition_columns
from mixclust_db.io.validation import get_source_columns


def align_categories(models: Models, target: FeatureSchema) -> Models:
    """Return `models` with categories and partition keys that compare as those of the source columns `target`.

    The result is for its summaries: where a model's categories change, its `clustering` no longer fits them. Several
    results can have one partition key. If nothing differs, `models` itself is returned.
    """
    if not models:
        return models
    targets = {column.name.lower(): column for column in target.columns}
    changed = {
        column.name: replace(column, sql_type=other.sql_type, unit=other.unit, collation=other.collation)
        for column in get_source_columns(models[0]).columns
        if (other := targets.get(column.name.lower())) and _needs_conversion(column, other)
    }
    return tuple(_convert_model(model, changed) for model in models) if changed else models


def align_previous(previous: Models, target: FeatureSchema) -> Models:
    """Return `align_categories` of `previous`, with only the largest model for each partition key."""
    aligned = align_categories(previous, target)
    if aligned is previous:
        return previous
    by_key: dict[PartitionKey, Model] = {}
    for model in sorted(aligned, key=lambda model: -model.summary.n_rows):
        largest = by_key.setdefault(model.partition_key, model)
        by_key[model.partition_key] = replace(largest, next_id=max(largest.next_id, model.next_id))
    return tuple(by_key.values())


def convert_partition_key(model: Model, key: Sequence[str | None]) -> PartitionKey:
    """Return `key`, from any model with the same `partition_by`, as a partition key of `model`."""
    pairs = zip(find_partition_columns(model.schema, model.options.partition_by), key, strict=True)
    return tuple(None if value is None else convert_categories(column, [value])[0] for column, value in pairs)


def _needs_conversion(column: Column, target: Column) -> bool:
    """Return whether both columns hold default categories, and one value can be a different string in each."""
    if not (has_default_categories(column) and has_default_categories(target)):
        return False
    category_type = get_category_type(column.sql_type)
    is_text = category_type == "text"
    return category_type != get_category_type(target.sql_type) or (is_text and column.collation != target.collation)


def _convert_model(model: Model, changed: dict[str, Column]) -> Model:
    """Return `model` with the columns `changed`, by name, and with their categories converted."""
    schema = FeatureSchema(tuple(changed.get(column.name, column) for column in model.schema.columns))
    summary, featurizer = replace(model.summary, schema=schema), model.featurizer
    if featurizer:
        columns = (_convert_featurizer(column, changed.get(column.column.name)) for column in featurizer.columns)
        featurizer = replace(featurizer, columns=tuple(columns))
    converted = replace(model, summary=summary, featurizer=featurizer)
    if any(column.name in changed for column in schema.categorical):
        values = tuple(
            convert_categories(column, categories) if column.name in changed else categories
            for column, categories in zip(schema.categorical, summary.vocabulary.values, strict=True)
        )
        distinct = Vocabulary(tuple(tuple(dict.fromkeys(categories)) for categories in values))
        vocabulary = Vocabulary(values)
        summary = align_summary(replace(summary, vocabulary=vocabulary, leaf_sample=None), schema, distinct)
        clusters = model.clusters._replace(counts=vocabulary.map_counts(model.clusters.counts, distinct))
        converted = replace(converted, summary=summary, scaler=fit_scalers(summary)[0], clusters=clusters)
    return replace(converted, partition_key=convert_partition_key(converted, model.partition_key))


def _convert_featurizer(featurizer: ColumnFeaturizer, column: Column | None) -> ColumnFeaturizer:
    if column is None:
        return featurizer
    return replace(featurizer, column=column, values=convert_categories(column, featurizer.values))
