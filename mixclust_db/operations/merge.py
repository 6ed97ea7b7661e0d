"""`merge`: one model from several that were fitted on different rows. It merges their CF-trees and reclusters."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain

from mixclust_db.encoders.category_types import are_comparable, get_category_type
from mixclust_db.encoders.registry import get_encoder
from mixclust_db.engine.cftree.merge import merge_summaries
from mixclust_db.engine.cftree.summary import ScanSummary
from mixclust_db.engine.lifecycle.featurizer_alignment import (
    TimeShift,
    convert_summary,
    merge_featurizers,
)
from mixclust_db.engine.lifecycle.simulation import attach_simulated_sample, simulate_sample
from mixclust_db.engine.model import Model, Models, PartitionKey
from mixclust_db.engine.objects.featurizer import ObjectFeaturizer
from mixclust_db.engine.preprocessing.scaler import fit_scalers
from mixclust_db.engine.schema import Collation, Column, ColumnReason, FeatureSchema
from mixclust_db.errors import MixclustError, OptionReference, format_names
from mixclust_db.io.model_format import MODEL_SCHEMA
from mixclust_db.io.partitions import get_partition_sort_key
from mixclust_db.io.schema import check_width
from mixclust_db.io.scorer import get_used_columns
from mixclust_db.io.validation import get_source_columns
from mixclust_db.operations.base import Call
from mixclust_db.operations.category_alignment import align_categories
from mixclust_db.operations.encoder_merging import ColumnVersion, convert_encoders, merge_encoders
from mixclust_db.operations.fit import fit_partitions, resolve_scan_options
from mixclust_db.operations.lineage import add_note, validate_compatible_models, validate_previous
from mixclust_db.operations.recluster import apply_method_options, validate_summary_method
from mixclust_db.operations.sampling import validate_unsampled
from mixclust_db.operations.tree_scan import ScanResult, check_partition_count
from mixclust_db.options import Options

MAX_MODEL_COUNT = 200  # The query has a step for each model, and holds them all in memory.
_EXAMPLE = "CREATE TABLE everyone AS FROM mixclust.merge(['north', 'south'])"


def merge_models(given: Options, *loaded: Models) -> Models:
    """Return the merged models. `loaded` holds the tables of `given.models`, and then that of `previous`, if any.

    The result does not depend on the order of the tables.
    """
    tables = list(loaded[: len(given.models)])
    previous = () if given.previous is None else loaded[-1]
    _validate_tables(tables)
    for models in tables:
        validate_unsampled(models, "merge")
    tables.sort(key=lambda models: (-sum(model.summary.n_rows for model in models), models[0].model_id or ""))
    options = _merge_options(tables, given, inherits_k=bool(previous))
    schema = _merge_schemas(tables)
    validate_previous(previous, options, [column.name for column in schema.columns])

    # Convert every summary to the same features.
    original_tables, tables = tables, [align_categories(convert_encoders(models, schema), schema) for models in tables]
    featurizer = _merge_table_featurizers(tables) if options.object_id else None
    if featurizer is not None:
        schema = featurizer.schema
    summaries: dict[PartitionKey, list[ScanSummary]] = defaultdict(list)
    for original, model in zip(chain.from_iterable(original_tables), chain.from_iterable(tables), strict=True):
        if featurizer is not None:
            summary = _convert_object_summary(model, featurizer)
        elif model is original:
            summary = attach_simulated_sample(model)
        else:
            summary = replace(model.summary, leaf_sample=simulate_sample(model.summary, model.scaler, model.options))
        summaries[model.partition_key].append(summary)
    check_partition_count(len(summaries))

    scan_options = resolve_scan_options(options, previous)
    results = {
        key: ScanResult(merge_summaries(summaries[key], schema, scan_options), featurizer=featurizer)
        for key in sorted(summaries, key=get_partition_sort_key)
    }
    merged = fit_partitions(results, options, previous, stored=tuple(chain.from_iterable(tables)))
    if not previous and any(model.names for model in chain.from_iterable(tables)):
        note = "The clusters are numbered afresh; add previous := one of the models to keep its names."
        return add_note(merged, note)
    return merged


def _validate_model_count(options: Options) -> None:
    if not options.models:
        raise MixclustError(f"models is an empty list; name the stored models, as in: {_EXAMPLE}")
    if len(options.models) > MAX_MODEL_COUNT:
        raise MixclustError(
            f"models lists {len(options.models):,} models, and the limit is {MAX_MODEL_COUNT}; merge them in stages."
        )


def _validate_tables(tables: Sequence[Models]) -> None:
    """Raise MixclustError if a table is listed twice, or is incompatible with the first. Positions count from 1."""
    position_by_id: dict[str, int] = {}
    for position, (model, *_) in enumerate(tables, 1):
        if model.model_id and position_by_id.setdefault(model.model_id, position) != position:
            raise MixclustError(
                f"Models {position_by_id[model.model_id]} and {position} in the list are the same model, "
                "so its rows would count twice; list it once."
            )
        validate_compatible_models(tables[0][0].options, model.options, ("Model 1 in the list", f"model {position}"))


def _merge_options(tables: Sequence[Models], given: Options, inherits_k: bool) -> Options:
    """Return the options of the first table, with the `given` ones over them.

    Unless it is given or inherited, k is the largest that was requested, or None if any model chose its own.
    """
    stored = [model.options for model in chain.from_iterable(tables)]
    methods = sorted({options.method_name for options in stored})
    if len(methods) > 1 and not given.method:
        raise MixclustError(
            t"The models use the methods {format_names(methods)}; "
            t"choose one with {OptionReference('method', methods[0])}."
        )
    if len({options.scale for options in stored}) > 1:
        raise MixclustError(
            t"Some of the models have {OptionReference('scale', False)} and some do not; fit them with the same scale."
        )
    if len({frozenset(map(str.lower, options.totals)) for options in stored}) > 1:
        raise MixclustError("The models have different totals; fit them with the same totals.")

    stored_ks = [options.k or 0 for options in stored]
    k = given.k or (max(stored_ks) if all(stored_ks) and not inherits_k else None)
    stored_budgets = [options.max_leaves or 0 for options in stored]
    max_leaves = given.max_leaves or (max(*stored_budgets, k or 0) if all(stored_budgets) else None)
    options = replace(apply_method_options(stored[0], given), k=k, max_leaves=max_leaves, names=given.names)
    options.validate_for_fit()
    validate_summary_method(options, "merge")
    return options


def _merge_table_featurizers(tables: Sequence[Models]) -> ObjectFeaturizer:
    """Return the featurizer of the merged model. The largest partition of each table represents it."""
    largest = [max(models, key=lambda model: model.summary.n_rows) for models in tables]
    return merge_featurizers([model.require_featurizer() for model in largest], [model.summary for model in largest])


def _convert_object_summary(model: Model, featurizer: ObjectFeaturizer) -> ScanSummary:
    """Return the summary of `model` in the features and at the reference date of `featurizer`, with a sample."""
    stored_featurizer = model.require_featurizer()
    summary = convert_summary(model.summary, stored_featurizer, featurizer)
    summary = TimeShift.from_featurizers(stored_featurizer, featurizer).apply_to_summary(summary)
    return replace(summary, leaf_sample=simulate_sample(summary, fit_scalers(summary)[0], model.options))


def _merge_schemas(tables: Sequence[Models]) -> FeatureSchema:
    """Return the union of the tables' source columns. All must have a column that any of them uses."""
    used_names = {name.lower() for models in tables for name in _list_used_source_columns(models)}
    columns_by_table = [
        {column.name.lower(): column for column in get_source_columns(models[0]).columns} for models in tables
    ]
    merged_columns = []
    for name in dict.fromkeys(chain.from_iterable(columns_by_table)):
        columns = [columns_by_name.get(name) for columns_by_name in columns_by_table]
        versions = [ColumnVersion(column, models) for column, models in zip(columns, tables, strict=True) if column]
        merged_columns.append(_merge_column(versions, is_used=name in used_names, is_complete=all(columns)))
    merged_schema = FeatureSchema(tuple(merged_columns))
    check_width(merged_schema)
    return merged_schema


def _merge_collations(versions: Iterable[Column]) -> Collation:
    """Return the collation that keeps apart the codes that any fit found, and is exact only if all `versions` are."""
    collations = {column.collation for column in versions}
    return "case_sensitive" if "case_sensitive" in collations else "folded" if "folded" in collations else "exact"


def _list_used_source_columns(models: Models) -> list[str]:
    used_names = get_used_columns(models)
    return [column.source_column or column.name for column in models[0].schema.columns if column.name in used_names]


def _merge_column(versions: Sequence[ColumnVersion], is_used: bool, is_complete: bool) -> Column:
    """Return the merged column for the `versions` of one. `is_complete` says that every model has it."""
    columns = [version.column for version in versions]
    widest = max(columns, key=lambda column: 0 if column.role == "ignored" else column.width)
    read = [version for version in versions if version.column.role != "ignored"]
    ignored = [column for column in columns if column.role == "ignored" and column.reason != ColumnReason.EMPTY]
    if is_used and (ignored or not is_complete):
        cause = f"ignores it because {ignored[0].reason}" if ignored else "does not have it"
        raise MixclustError(
            f"One model uses the column '{widest.name}', but another {cause}; fit them all on the same columns, "
            "and with the same encoders."
        )
    if len({(version.column.encoder, version.column.inputs) for version in read}) > 1:
        read = [
            version for version in read if not version.is_empty and version.column.reason != ColumnReason.EMPTY
        ] or read[:1]
        merged = merge_encoders(read)
        if merged is None and is_used:
            raise _create_encoder_error([version.column for version in read])
        if merged is None:
            return replace(widest, role="ignored", reason="the merged models encode it differently", encoder=None)
        widest = merged
    for column, _ in read if is_used else ():
        if column.reason != ColumnReason.EMPTY:
            _validate_column_version(widest, column)
    return replace(widest, collation=_merge_collations(columns))


def _validate_column_version(column: Column, other: Column) -> None:
    """Raise MixclustError unless `other`, the same column in one of the models, can be merged into `column`."""
    if other.weight != column.weight:
        raise MixclustError(
            f"The column '{column.name}' has weight {column.weight:g} in one model and {other.weight:g} in another; "
            "fit them with the same weights."
        )
    if other.encoder != column.encoder:  # `merge_encoders` has accepted it.
        return
    types = get_category_type(column.sql_type), get_category_type(other.sql_type)
    if get_encoder(other) != get_encoder(column) or (column.role == "categorical" and not are_comparable(*types)):
        raise MixclustError(
            f"The column '{column.name}' is {column.role} ({column.sql_type[:60]}) in one model and {other.role} "
            f"({other.sql_type[:60]}) in another; cast it to one type, or name it in encoders, and fit them again."
        )
    if other.width not in (0, column.width):
        raise MixclustError(
            f"The lists in '{column.name}' have {column.width} numbers in one model and {other.width} in another; "
            "exclude the column from both fits."
        )


def _create_encoder_error(versions: Sequence[Column]) -> MixclustError:
    """Return the error for `versions` of a column whose features cannot be converted into each other."""
    column = versions[0]
    other = next(other for other in versions if (other.encoder, other.inputs) != (column.encoder, column.inputs))
    first, second = (get_encoder(version).format_spec()[:80] for version in (column, other))
    kinds = f"as {first} and as {second}" if first != second else f"as {first} with other fitted parameters"
    return MixclustError(
        f"The column '{column.name}' is encoded differently in two of the models, {kinds}; fit them again with one "
        "value for it in the option encoders, or add the rows of one to the other with update."
    )


CALLS = (
    Call(
        name="merge",
        arguments=("models",),
        options=("k", "method", "names", "previous", "max_leaves", "seed"),
        summary="One model from a list of models that were fitted on different rows. It reads no source.",
        example=_EXAMPLE,
        schema=MODEL_SCHEMA,
        function=merge_models,
        validate=_validate_model_count,
    ),
)
