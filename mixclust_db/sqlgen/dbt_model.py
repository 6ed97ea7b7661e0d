"""Generate the scoring SQL as the file of a dbt model."""

import json
import re

from mixclust_db.engine.model import Models
from mixclust_db.errors import MixclustError
from mixclust_db.options import Options
from mixclust_db.sqlgen.dialects import get_dialect
from mixclust_db.sqlgen.expressions import format_parameter
from mixclust_db.sqlgen.predict import build_scoring_select

_REF_PLACEHOLDER = format_parameter("ref")


def build_dbt_model(models: Models, ref: str, options: Options) -> str:
    """Return the text of a model file that scores the dbt model, seed or snapshot named `ref`."""
    if not re.fullmatch(r"[\w.\- ]+", ref):
        raise MixclustError(f"ref must be the name of a dbt model, such as customers, but it is {ref[:80]!r}.")
    dialect = get_dialect(options.dialect)
    # Under --empty, --sample or a microbatch, ref() expands to a subquery that already has an alias.
    sql = build_scoring_select(models, f"(SELECT * FROM {_REF_PLACEHOLDER})", dialect, options, None)
    # Jinja would evaluate braces in a name or a category, and would normalize its carriage returns.
    escaped = re.sub(r"[{\r]", lambda match: "{{ " + json.dumps(match[0]) + " }}", sql)
    origin = f" from the model {models[0].model_id}" if models[0].model_id else ""
    header = f"-- Written by mixclust for {dialect.name}{origin}. Export it again after a new fit.\n"
    if not dialect.is_within_view_limit(sql):
        header += f"-- {dialect.name} limits a view to {dialect.max_view_length:,} characters.\n"
        header += "{{ config(materialized='table') }}\n"
    return header + escaped.replace(_REF_PLACEHOLDER, f"{{{{ ref('{ref}') }}}}") + "\n"
