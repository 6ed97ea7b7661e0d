"""`to_sql`: a model's scoring as one plain SELECT."""

import pyarrow as pa

from mixclust_db.engine.model import Models
from mixclust_db.operations.base import Call
from mixclust_db.options import SCORING_OPTIONS, Options
lazy from mixclust_db.sqlgen.predict import build_scoring_sql  # It imports sqlglot, which no other call needs.

SCORING_SQL_SCHEMA = pa.schema({"sql": pa.string()})


def export_scoring_sql(options: Options, models: Models) -> pa.Table:
    """Return one row with the query. It only names the source, which may be in another database."""
    return pa.table([[build_scoring_sql(models, options.source or "", options)]], schema=SCORING_SQL_SCHEMA)


CALLS = (
    Call(
        name="to_sql",
        arguments=("model", "source"),
        options=("dialect", *SCORING_OPTIONS),
        summary="One row with a plain SELECT that scores the source as predict does, in DuckDB or another database.",
        example="FROM mixclust.to_sql('segments', 'new_customers', dialect := 'postgres')",
        schema=SCORING_SQL_SCHEMA,
        function=export_scoring_sql,
        reads_source=False,
    ),
)
