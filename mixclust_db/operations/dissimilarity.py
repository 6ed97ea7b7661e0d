"""`dissimilarity`: the pairwise dissimilarities of objects, or each object's nearest neighbours."""

from functools import partial

import numpy as np
import pyarrow as pa

from mixclust_db.engine.utils.arrays import Float64Array, Int64Array
from mixclust_db.engine.utils.threads import MAX_THREADS, map_in_parallel
from mixclust_db.errors import MixclustError, OptionReference, format_suggestion
from mixclust_db.io.batching import DUCKDB_CHUNK_ROWS
from mixclust_db.io.objects.chunks import SourceSummary
from mixclust_db.io.objects.fit_reader import ObjectFitReader
from mixclust_db.io.schema import SourceSchema, build_feature_schema
from mixclust_db.operations.base import Call
from mixclust_db.options import Options
lazy from mixclust_db.engine.distances.neighbours import NeighbourSearch

METRICS = ("mv_rep", "minimal_hausdorff", "maximal_hausdorff", "average_hausdorff")
MAX_ALL_PAIRS_OBJECTS = 5_000  # 12.5 million pairs.
MAX_STEPS = 1e12  # Ten to thirty minutes of one core.
STEPS_PER_ROW = 5e5  # A chunk then takes about a second.
MAX_ROWS_PER_OBJECT = DUCKDB_CHUNK_ROWS // MAX_THREADS  # A chunk still has an object for each thread.


class ObjectComparer:
    """Holds all objects of a source and, after `build_index`, compares any of them with the others.

    Objects are identified by their rank: their index in the order of their ids.
    """

    def __init__(self, options: Options, schema: SourceSchema) -> None:
        self._options = options
        self._reader = ObjectFitReader(build_feature_schema(schema, options), schema, options, include_object_rows=True)
        self._chunks: list[pa.StructArray] = []
        self._search: NeighbourSearch | None = None

    def update(self, batch: pa.StructArray) -> None:
        """Add the next objects."""
        self._chunks.append(batch)
        if not self._options.top and SourceSummary.from_chunk(batch).n_objects > MAX_ALL_PAIRS_OBJECTS:
            raise MixclustError(
                t"The source has more than {MAX_ALL_PAIRS_OBJECTS:,} objects, which is the limit for all pairs; "
                t"add {OptionReference('top', 10)} to keep each object's nearest ones, or filter the source."
            )

    def build_index(self, object_indices: list[int] | None) -> None:
        """Prepare the search. `object_indices[rank]` is an object's index among those added; None if there are none."""
        chunks, self._chunks = self._chunks, []
        if object_indices:
            _, rows = self._reader.read(chunks)
            featurizer = self._reader.featurizer
            assert rows.object_rows is not None and featurizer is not None
            object_rows = rows.object_rows.take(np.array(object_indices))
            self._search = NeighbourSearch.from_object_rows(object_rows, featurizer.compared_schema, self._options)

    def count_padding_rows(self, ranks: Int64Array) -> Int64Array:
        """Return a row count for each object, in proportion to its cost. Raises MixclustError above MAX_STEPS."""
        search = self._search
        assert search is not None
        # A full chunk shows that the query has no filter for a few objects, so all of them will be compared.
        step_count = (search.work if len(ranks) >= DUCKDB_CHUNK_ROWS else search.work[ranks]).sum()
        if step_count > MAX_STEPS:
            raise MixclustError(
                f"Comparing these {len(search):,} objects takes about {step_count:.0e} steps, and the limit is "
                f"{MAX_STEPS:.0e}; select a few of them with WHERE a = ..., or use fewer objects or rows."
            )
        return np.clip(search.work[ranks] / STEPS_PER_ROW, 1, MAX_ROWS_PER_OBJECT).astype(np.int64)

    def find_neighbours(self, ranks: Int64Array) -> list[tuple[Int64Array, Float64Array]]:
        """Return the ranks and dissimilarities of each object's `top` nearest objects, or of all that rank after it."""
        search, top = self._search, self._options.top
        assert search is not None
        compare = partial(search.find_nearest, top=top) if top else search.compare_with_later
        # DuckDB gives one thread a whole chunk of objects, so they are parallelized here.
        mean_step_count = int(search.work[ranks].sum()) // max(len(ranks), 1)
        return map_in_parallel(compare, ranks.tolist(), mean_step_count)


def _validate_metric(options: Options) -> None:
    metric = options.metric or METRICS[0]
    if metric not in METRICS:
        suggestion = format_suggestion(metric, METRICS, "metrics")
        raise MixclustError(f"There is no metric '{metric}' for objects. {suggestion}")
    if metric != "mv_rep" and options.epsilon is not None:
        raise MixclustError(f"epsilon has no effect with metric '{metric}'; remove it, or set metric to 'mv_rep'.")


CALLS = (
    Call(
        name="dissimilarity",
        arguments=("source", "object_id"),
        options=(
            "metric",
            "top",
            "include",
            "exclude",
            "categorical",
            "weights",
            "scale",
            "epsilon",
            "gamma",
            "encoders",
        ),
        summary="How unlike each pair of objects is; with top, each object's nearest ones.",
        example="FROM mixclust.dissimilarity('orders', object_id := 'customer_id', top := 5)",
        validate=_validate_metric,
    ),
)
