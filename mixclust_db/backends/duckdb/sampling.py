"""The plan and the steps of a fit's scan with `sample`."""

from dataclasses import replace

import numpy as np

from mixclust_db.backends.duckdb.objects.store import ObjectStore
from mixclust_db.backends.duckdb.query_builder import QueryBuilder, Relation, State
from mixclust_db.backends.duckdb.templates import Sql, render_template, wrap_in_parentheses
from mixclust_db.backends.duckdb.udf_registry import register_step
from mixclust_db.engine.model import Models
from mixclust_db.operations.fit import FitAggregator
from mixclust_db.operations.sampling import create_empty_sample_error, extrapolate_models, resolve_fraction
from mixclust_db.options import Options

MAX_SORTED_ROWS = 1_000_000  # Empirical: it trades memory against the time of the scan.


def plan_sampled_scan(query: QueryBuilder, aggregator: State, source: Relation) -> State:
    """Plan the update of `aggregator` with a sample of `source`, and return its models."""
    if query.options.object_id:
        return query.add_step(_fit_sampled_objects, aggregator, query.share_objects(after=aggregator))
    sample = query.options.sample
    assert sample is not None
    fraction = Sql(f"'{sample!r}'::DOUBLE")
    if sample > 1:
        count = query.add_cte(Sql(f"SELECT least(1, {fraction} / greatest(count(*), 1)) FROM {source.table}"))
        fraction = Sql(f"(FROM {count})")
    seed = Sql(str(query.options.effective_seed))
    # Below a sort, all threads scan the source. But it holds the whole sample.
    order = Sql("ORDER BY _mixclust_position" if 1 < sample <= MAX_SORTED_ROWS else "")
    select = render_template("sampled_rows", source=source.table, seed=seed, fraction=fraction, order=order)
    rows = wrap_in_parentheses(select)
    return query.add_step(_finalize_sampled_rows, query.add_scan(aggregator, replace(source, table=rows)), fraction)


@register_step("finalize_sampled_rows")
def _finalize_sampled_rows(options: Options, aggregator: FitAggregator, fraction: float) -> Models:
    if fraction < 1 and aggregator.is_empty:
        raise create_empty_sample_error(options.sample)
    return extrapolate_models(aggregator.finalize(), fraction)


@register_step("fit_sampled_objects")
def _fit_sampled_objects(options: Options, aggregator: FitAggregator, objects: ObjectStore) -> Models:
    """Fit consecutive objects, which are a uniform sample. All rows were grouped, so they set the reference date."""
    population = objects.summary.n_objects
    size = round(population * resolve_fraction(options.sample, lambda: population))
    if population and not size:
        raise create_empty_sample_error(options.sample)
    # Only a range that starts at 0 fills the feature cache, so the default seed selects that one.
    start = int(np.random.default_rng(options.seed).integers(population - size + 1)) if options.seed else 0
    for chunk in objects if size == population else objects.iter_sample(start, size):
        aggregator.update(chunk)
    return extrapolate_models(aggregator.finalize(), size / population if population else 1.0)
