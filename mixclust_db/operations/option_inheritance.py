"""The options that a refit inherits from its `previous` model."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from mixclust_db.engine.objects.featurizer import list_weightable_features
from mixclust_db.errors import MixclustError, format_names
from mixclust_db.io.schema import SourceSchema, normalize_name
from mixclust_db.method_registry import METHOD_SPECS, METHODS_BY_OPTION
from mixclust_db.options import Options

# `as_of` and `sample` apply to one run. `k` is inherited per group, by `lineage.resolve_k`.
_NOT_INHERITED = ("as_of", "sample", "k")
# Options that define what a row or an object is, so a refit cannot drop them silently; each with a hint.
_STRUCTURAL_OPTIONS = {
    "object_id": "set object_id to the column's new name",
    "partition_by": "give the column its previous name, or remove previous",
    "row_weight": "set row_weight to the column's new name, or to '' for no row weight",
}


def resolve_refit_options(options: Options, stored: Options, schema: SourceSchema | None = None) -> Options:
    """Return the `options` of a fit, completed with the `stored` options of its `previous` model.

    A given option replaces the stored one, and stored values that contradict a given option are dropped. With
    the source's `schema`, so are stored references to columns that the source lacks.

    Raises MixclustError if the source lacks an inherited `object_id`, `partition_by` or `row_weight` column, or if
    no column of an inherited `include` remains.
    """
    if not options.inherit:
        return options
    given = options.get_explicit_values()
    inherited = {name: value for name, value in stored.to_dict().items() if name not in (*given, *_NOT_INHERITED)}
    _drop_inapplicable_options(inherited, options, stored)
    if schema is not None:
        _validate_structural_columns(inherited, schema)
    resolved = _resolve_column_selection(replace(options, **inherited), inherited.keys(), schema)
    return _resolve_column_settings(resolved, inherited.keys(), stored, schema)


def _drop_inapplicable_options(inherited: dict[str, Any], options: Options, stored: Options) -> None:
    """Remove from `inherited` the options that the given method, `k`, `scale` or `object_id` rule out."""
    method = options.method or stored.method_name
    inapplicable = [name for name, methods in METHODS_BY_OPTION.items() if method not in methods]
    if METHOD_SPECS[method].needs_object_rows or "object_id" in options.explicit_defaults:
        inapplicable += ["totals", "event_id"]
    if options.k and stored.max_leaves and options.k > stored.max_leaves:
        inapplicable.append("max_leaves")
    if inherited.get("scale", options.scale) != stored.scale:
        inapplicable.append("threshold")  # It is a distance in the units that `scale` selects.
    for name in inapplicable:
        inherited.pop(name, None)


def _validate_structural_columns(inherited: dict[str, Any], schema: SourceSchema) -> None:
    """Raise MixclustError if `schema` lacks a column of an inherited option in `_STRUCTURAL_OPTIONS`."""
    for option, hint in _STRUCTURAL_OPTIONS.items():
        value = inherited.get(option, ())
        for name in [value] if isinstance(value, str) else value:
            if schema.get(name) is None:
                raise MixclustError(
                    f"{option} is inherited from previous and names the column '{name}', "
                    f"which the source does not have; {hint}."
                )


def _resolve_column_selection(options: Options, inherited_names: Iterable[str], schema: SourceSchema | None) -> Options:
    """Return `options` with an inherited `include` and `exclude` adjusted to the given options and to `schema`."""
    given = replace(options, **{name: getattr(Options(), name) for name in inherited_names})
    weighted = [name for name, weight in (given.weights or {}).items() if weight and not options.object_id]
    requested = (*given.include, *given.categorical, *(given.encoders or ()), *weighted)
    if options.exclude and not given.exclude:
        exclude = _remove_columns(options.exclude, requested)
        absent = _find_absent_columns(exclude, schema)
        options = replace(options, exclude=_remove_columns(exclude, absent), absent_exclusions=absent)
    if options.include and not given.include:
        include = _remove_columns(options.include, _find_absent_columns(options.include, schema))
        added = _remove_columns(requested, (*include, *_find_absent_columns(requested, schema)))
        if not (include := _remove_columns((*include, *added), given.exclude)):
            raise MixclustError(
                f"include is inherited from previous and names {format_names(options.include)}, "
                "all of which are excluded or missing from the source; "
                "set include to other columns, or to [] for all."
            )
        options = replace(options, include=include)
    return options


def _resolve_column_settings(
    options: Options, inherited_names: Iterable[str], stored: Options, schema: SourceSchema | None
) -> Options:
    """Return `options` without the inherited settings, such as `weights`, of the columns that are not in use."""
    inherited = set(inherited_names)
    structural = (*options.object_id, *options.partition_by, options.row_weight or "")
    named = (*options.categorical, *(options.encoders or ()), *options.totals, *(options.weights or ()))
    unavailable = (*structural, *_find_absent_columns(named, schema))
    unused = (*unavailable, *options.exclude, *(_remove_columns(named, options.include) if options.include else ()))
    if "encoders" in inherited and options.encoders:
        given = [
            name for option in ("categorical", "totals") if option not in inherited for name in getattr(options, option)
        ]
        kept = _remove_columns(options.encoders, (*unused, *given))
        options = replace(options, encoders={name: options.encoders[name] for name in kept} or None)
    if "categorical" in inherited:
        redeclared = (*options.totals, *(options.encoders or ()))
        options = replace(options, categorical=_remove_columns(options.categorical, (*unused, *redeclared)))
    if "event_id" in inherited and options.event_id and _find_absent_columns([options.event_id], schema):
        options = replace(options, event_id=None)
    if "totals" in inherited:
        options = replace(options, totals=_remove_columns(options.totals, (*unavailable, *options.categorical_names)))
    if "weights" in inherited and options.weights:
        # The weights of an object model may also name derived features, and columns that are only summed.
        derived = {normalize_name(name) for name in _list_derived_features(options, stored, schema)}
        used = _remove_columns(options.weights, unused)
        weights = {
            name: value for name, value in options.weights.items() if name in used or normalize_name(name) in derived
        }
        options = replace(options, weights=weights or None)
    return options


def _list_derived_features(options: Options, stored: Options, schema: SourceSchema | None) -> list[str]:
    """Return the names that `weights` accepts for objects, other than those of the clustered columns."""
    if not options.object_id:
        return []
    if schema is None:
        return list(stored.weights or ())
    dates = [column.name for column in schema.columns if column.is_date]
    excluded = (*options.exclude, *options.categorical_names, *options.object_id, *options.partition_by)
    not_included = _remove_columns(dates, options.include) if options.include else ()
    dates = list(_remove_columns(dates, (*excluded, *not_included)))
    return [*options.totals, *list_weightable_features(options.totals, dates)]


def _remove_columns(names: Iterable[str], removed: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct `names` that are not in `removed`, ignoring letter case."""
    removed_keys = set(map(normalize_name, removed))
    return tuple(
        name for key, name in {normalize_name(name): name for name in names}.items() if key not in removed_keys
    )


def _find_absent_columns(names: Iterable[str], schema: SourceSchema | None) -> tuple[str, ...]:
    """Return the `names` that `schema` lacks; none if the schema is unknown."""
    return () if schema is None else tuple(name for name in names if schema.get(name) is None)
