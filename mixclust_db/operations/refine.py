"""`refine`: BIRCH's Phase 4, which recomputes the cluster centres from the rows of a source."""

from collections.abc import Iterable
from typing import Self

import pyarrow as pa

from mixclust_db.engine.lifecycle.refinement import PartialSums, RefinementPass
from mixclust_db.engine.model import Models
from mixclust_db.engine.privacy.anonymization import anonymize_stored_models
from mixclust_db.io.batch_reader import Chunks
from mixclust_db.io.model_format import MODEL_SCHEMA
from mixclust_db.io.schema import SourceSchema
from mixclust_db.io.scorer import Scorer
from mixclust_db.operations.base import Call
from mixclust_db.options import SOURCE_OPTIONS, Options


class RefineAggregator:
    """The `Aggregator[Models]` of one pass: it assigns each row to a cluster, and sums the rows by cluster."""

    def __init__(self, models: Models, schema: SourceSchema, options: Options, recentre: bool = True) -> None:
        """Validate `models` against the source's `schema`. Without `recentre` the pass only counts the clusters."""
        models = anonymize_stored_models(models)
        self._pass = RefinementPass(models, recentre)
        self._scorer = Scorer(models, schema, options, all_columns=True)
        self._totals = self._pass.add_partial_sums()

    @property
    def sum_count(self) -> int:
        """The number of clusters times the number of terms that are summed for each."""
        return int(self._totals[0].size)

    def update(self, batch: pa.StructArray) -> None:
        self.add_partial_sums([self.compute_partial_sums([batch])])

    def merge(self, other: Self) -> None:
        self._totals += other._totals

    def finalize(self) -> Models:
        return self._pass.build_models(self._totals)

    def compute_partial_sums(self, chunks: Chunks) -> PartialSums:
        """Return the sums of `chunks`, without adding them. Rows of a partition that has no model are skipped."""
        rows = self._scorer.reader.read(chunks)
        if not self._scorer.partition_columns:
            return self._pass.compute_partial_sums(rows, None)
        row_indices, model_indices = self._scorer.sort_rows_by_model(chunks)
        return self._pass.compute_partial_sums(rows.take(row_indices), model_indices)

    def add_partial_sums(self, partial_sums: Iterable[PartialSums]) -> None:
        """Add results of `compute_partial_sums`, or sums of them, to the totals."""
        self._pass.add_partial_sums(partial_sums, self._totals)


def get_pass_count(options: Options) -> int:
    """Return the number of passes of a `refine` call."""
    return 1 if options.passes is None else options.passes


CALLS = (
    Call(
        name="refine",
        arguments=("model", "source"),
        options=("passes", *SOURCE_OPTIONS),
        summary="The model with its centres recomputed from the rows of the source, and the same ids.",
        example="CREATE TABLE refined AS FROM mixclust.refine('segments', 'customers', passes := 2)",
        schema=MODEL_SCHEMA,
    ),
)
