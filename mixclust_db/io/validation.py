"""Check that a source and the options of a call are compatible with a stored model."""

from collections import defaultdict
from collections.abc import Collection

from mixclust_db.encoders.base import MAX_SHOWN_TYPE_LENGTH
from mixclust_db.encoders.categorical import has_default_categories
from mixclust_db.encoders.category_types import find_unrepresentable_code, get_category_type
from mixclust_db.engine.model import Model, Models
from mixclust_db.engine.schema import FeatureSchema
from mixclust_db.errors import MixclustError, OptionReference
from mixclust_db.io.partitions import find_partition_columns
from mixclust_db.io.schema import SourceSchema
from mixclust_db.options import Options


def check_model_kind(models: Models, options: Options) -> None:
    """Raise unless `options` have `object_id` exactly when `models` are of objects, and `as_of` only then."""
    fitted_ids = models[0].options.object_id
    if fitted_ids and not options.object_id:
        object_id = OptionReference("object_id", fitted_ids[0] if len(fitted_ids) == 1 else tuple(fitted_ids))
        raise MixclustError(t"This is a model of objects; remove object_id, or set {object_id}.")
    if options.object_id and not fitted_ids:
        raise MixclustError("This is a model of rows; remove object_id, or fit it again with object_id.")
    if options.as_of and not fitted_ids:
        raise MixclustError("as_of applies to objects, but this is a model of rows; remove it.")
    check_as_of_output(options)


def check_as_of_output(options: Options) -> None:
    """Raise if `outputs` asks for the reference date of rows, which have none."""
    if "as_of" in options.outputs and not options.object_id:
        raise MixclustError("outputs has 'as_of', which applies to objects, but this is a model of rows; remove it.")


def check_codes(models: Models, source_schema: SourceSchema) -> None:
    """Raise if a source column has a type that cannot hold a category of the model, as a number cannot hold '007'.

    This happens when a later CSV file has only numeric-looking codes, and is therefore read as numbers.
    """
    changed_columns = [
        (column, source)
        for column in get_source_columns(models[0]).columns
        if has_default_categories(column)
        and (source := source_schema.get(column.name))
        and source.sql_type != column.sql_type
    ]
    categories = collect_categories(models, is_used_only=True) if changed_columns else {}
    for column, source in changed_columns:
        types = get_category_type(column.sql_type), get_category_type(source.sql_type)
        if code := find_unrepresentable_code(categories.get(column.name, ()), *types):
            raise MixclustError(
                f"The column '{column.name}' had codes such as '{code[:60]}' in the fit, but it is {source.shown_type} "
                f"in this source, which changes them; pass it as {column.sql_type[:MAX_SHOWN_TYPE_LENGTH]}, for a CSV "
                "file with a SELECT over read_csv(..., types := ...)."
            )


def get_source_columns(model: Model) -> FeatureSchema:
    """Return the columns that `model` encodes from source rows. For objects, their aggregates are its features."""
    return model.featurizer.source_schema if model.featurizer else model.schema


def collect_categories(models: Models, is_used_only: bool = False) -> dict[str, Collection[str]]:
    """Return the distinct partition keys and categories of `models`, by column name.

    With `is_used_only`, a model of rows contributes only the columns that affect its labels.
    """
    first = models[0]
    categories: dict[str, dict[str, None]] = defaultdict(dict)
    for index, column in enumerate(find_partition_columns(first.schema, first.options.partition_by)):
        keys = (model.partition_key[index] for model in models)
        categories[column.name] = dict.fromkeys(key for key in keys if key is not None)
    for featurizer in first.featurizer.columns if first.featurizer else ():
        categories[featurizer.column.name] |= dict.fromkeys(featurizer.values)
    for model in models:
        for position in model.scaler.used_categorical if is_used_only else range(len(model.schema.categorical)):
            values = model.summary.vocabulary.values[position]
            categories[model.schema.categorical[position].name] |= dict.fromkeys(values)
    return dict(categories)
