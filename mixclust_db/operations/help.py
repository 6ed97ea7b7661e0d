"""`help`: lists the calls from their declarations."""

import pyarrow as pa

from mixclust_db.operations import get_calls
from mixclust_db.operations.base import Call
from mixclust_db.options import Options

HELP_SCHEMA = pa.schema(dict.fromkeys(("call", "arguments", "options", "description", "example"), pa.string()))
_FIRST_CALLS = ("cluster", "fit", "predict", "clusters", "profile", "features")  # The others follow alphabetically.
# A scalar macro (sql/value_dissimilarity.sql), and so not among the table macros of `get_calls`.
_VALUE_DISSIMILARITY = Call(
    name="value_dissimilarity",
    arguments=("a", "b"),
    options=("epsilon",),
    summary="A scalar: how different two lists of values are, from 0 to 1.",
    example="SELECT mixclust.value_dissimilarity([0, 1], [1, 5], epsilon := 1)",
)


def list_calls(options: Options) -> pa.Table:
    """Return one row of HELP_SCHEMA for each call."""
    calls = {**get_calls(), _VALUE_DISSIMILARITY.name: _VALUE_DISSIMILARITY}
    ordered_calls = (calls[name] for name in dict.fromkeys((*_FIRST_CALLS, *sorted(calls))))
    records = [
        {
            "call": call.name,
            "arguments": ", ".join(call.arguments),
            "options": ", ".join(call.options),
            "description": call.summary,
            "example": call.example,
        }
        for call in ordered_calls
    ]
    return pa.Table.from_pylist(records, HELP_SCHEMA)


CALLS = (
    Call(
        name="help",
        arguments=(),
        summary="Every call with its options.",
        example="FROM mixclust.help()",
        schema=HELP_SCHEMA,
        function=list_calls,
    ),
)
