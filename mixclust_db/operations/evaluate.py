"""`evaluate`: the agreement between clusters and known classes."""

import pyarrow as pa

from mixclust_db.engine.metrics import AgreementMetrics, compute_agreement
from mixclust_db.errors import MixclustError
from mixclust_db.io.schema import SourceSchema
from mixclust_db.operations.base import Call
from mixclust_db.options import Options

AGREEMENT_SCHEMA = pa.schema(dict.fromkeys(AgreementMetrics._fields, pa.float64()))


def evaluate_clusters(options: Options, schema: SourceSchema, contingency_table: pa.Table) -> pa.Table:
    """Return one row of metrics. `contingency_table` has a class index, a cluster index and a count in each row."""
    truth_column = schema.find(options.truth or "", "truth names")
    schema.find(options.found, "found names")
    if not len(contingency_table):
        raise MixclustError(f"No row has a known class in '{truth_column.name}', so there is nothing to evaluate.")
    metrics = compute_agreement(*(column.to_numpy() for column in contingency_table.columns))
    return pa.Table.from_pylist([metrics._asdict()], AGREEMENT_SCHEMA)


CALLS = (
    Call(
        name="evaluate",
        arguments=("source", "truth"),
        options=("found",),
        summary="How well the clusters agree with known classes: ac, pe, re, ari, nmi and matched_accuracy.",
        example="FROM mixclust.evaluate('labelled', truth := 'species', found := 'cluster')",
        schema=AGREEMENT_SCHEMA,
    ),
)
