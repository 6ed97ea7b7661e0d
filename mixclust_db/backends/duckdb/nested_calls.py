"""Calls whose source or model makes the same call. DuckDB does not expand a table macro inside itself.

In SELECT text, the inner call is replaced by the body of its macro. A view cannot be rewritten, because the planner
cannot tell how the calling connection resolves the names in it, so it gets an error that names the workaround.
"""

import re
from collections.abc import Collection

import duckdb

from mixclust_db.backends.duckdb.model_lookup import Catalog
from mixclust_db.backends.duckdb.templates import (
    Sql,
    join_with_commas,
    quote_identifier,
    quote_literal,
    wrap_in_parentheses,
)
from mixclust_db.errors import MixclustError
from mixclust_db.options import Options

# The keywords that can follow a table function that has no alias.
_CLAUSE_KEYWORDS = frozenset(
    (
        *("anti", "asof", "cross", "except", "full", "group", "having", "inner", "intersect", "join", "left"),
        *("limit", "natural", "offset", "on", "order", "positional", "qualify", "right", "select", "semi"),
        *("union", "using", "where", "window"),
    )
)
_MENTIONED_VIEWS_QUERY = """
    SELECT DISTINCT view_name FROM duckdb_views()
    WHERE NOT internal AND contains(lower({text}), lower(replace(view_name, '"', '""')))
"""


def expand_nested_calls(select: str, enclosing_call: str, call_names: Collection[str]) -> str:
    """Return the text `select` with each call of `call_names` replaced by the body of its macro.

    The text is unchanged unless it mentions `enclosing_call`, the call whose macro DuckDB is expanding. The other
    calls are replaced too, because they pass `enclosing_call` on to their own SELECT text.
    """
    if not re.search(rf"(?is)mixclust\b.*\b{enclosing_call}\b\W*\(", select):
        return select
    encoded = select.encode()  # DuckDB's token offsets count bytes.
    tokens = _split_tokens(encoded)
    words = [word for _, word in tokens]
    edits = []
    for first in range(len(words)):
        prefix = ["mixclust", ".", "main", "."] if words[first + 2 : first + 3] == ["main"] else ["mixclust", "."]
        opening = first + len(prefix) + 1
        if words[first : opening - 1] != prefix or words[opening : opening + 1] != ["("]:
            continue
        name, closing = words[opening - 1], _find_closing_parenthesis(words, opening)
        if name not in call_names or closing is None or closing == opening + 1:
            continue
        following = words[closing + 1] if closing + 1 < len(words) else ";"
        alias = f" AS {quote_identifier(name)}" if following in {*_CLAUSE_KEYWORDS, *",);"} else ""
        edits.append((tokens[first][0], tokens[opening][0], f"query(mixclust.main.{quote_identifier(f'_plan_{name}')}"))
        end = tokens[closing][0]
        edits.append((end, end + 1, f", _enclosing_call := {quote_literal(enclosing_call)})){alias}"))
    for start, end, replacement in sorted(edits, reverse=True):
        encoded = encoded[:start] + replacement.encode() + encoded[end:]
    return encoded.decode()


def _split_tokens(encoded: bytes) -> list[tuple[int, str]]:
    """Return the byte offset and the lower-case text of each token but comments, with identifiers unquoted."""
    spans = duckdb.tokenize(encoded.decode())
    ends = [*(start for start, _ in spans[1:]), len(encoded)]
    tokens = []
    for (start, kind), end in zip(spans, ends, strict=False):
        text = encoded[start:end].decode().strip().lower()
        if kind != duckdb.token_type.comment:
            tokens.append((start, text[1:-1] if re.fullmatch(r'"\w+"', text) else text))
    return tokens


def _find_closing_parenthesis(words: list[str], opening_index: int) -> int | None:
    """Return the index of the token that closes the parenthesis at `opening_index`, or None if there is none."""
    depth = 0
    for index in range(opening_index, len(words)):
        depth += (words[index] == "(") - (words[index] == ")")
        if depth == 0:
            return index
    return None


def add_recursion_guard(table: Sql, text: str, argument: str, enclosing_call: str, catalog: Catalog) -> Sql:
    """Return `table`, guarded to raise a mixclust error at bind time if it reads a view that calls `enclosing_call`.

    `text` is the value of `argument` that `table` was made from. Raises MixclustError at once if `text` names such a
    view with its schema. A bare name may be a CTE of the user's query, so a guard CTE checks it.
    """
    recursive_views: list[tuple[str, bool]] = []
    bound_calls: list[str] = []

    def record_call(name: str | None, options: Options) -> bool:
        bound_calls.append(name or "")
        return name == enclosing_call

    def is_recursive(cursor: duckdb.DuckDBPyConnection, relation: str) -> bool:
        bound_calls.clear()
        try:
            cursor.execute(f"DESCRIBE FROM {relation}")
        except duckdb.Error:
            return enclosing_call in bound_calls
        return False

    def find_views(cursor: duckdb.DuckDBPyConnection) -> None:
        if text.isidentifier() and not is_recursive(cursor, table):  # Listing the views takes ten times as long.
            return
        for (name,) in cursor.execute(_MENTIONED_VIEWS_QUERY.format(text=quote_literal(text))).fetchall():
            escaped = re.escape(name.replace('"', '""'))
            if re.search(rf"(?i)(?<!\w){escaped}(?!\w)", text):
                is_qualified = bool(re.search(rf'(?i)\.\s*"?{escaped}(?!\w)', text)) and is_recursive(cursor, table)
                if is_qualified or is_recursive(cursor, quote_identifier(name)):
                    recursive_views.append((name, is_qualified))

    catalog.run_lookup(table, find_views, record_call)
    guards = []
    for name, is_qualified in recursive_views:
        message = (
            f"{argument} reads the view '{name}', which calls {enclosing_call}, and DuckDB cannot expand a macro "
            f"inside itself; read the view in a CTE, as in WITH input AS (FROM the_view) FROM mixclust.{enclosing_call}"
            f"(..., {argument} := {"['input']" if argument == 'models' else "'input'"}), or store it in a table."
        )
        if is_qualified:
            raise MixclustError(message)
        # This CTE passes on the user's CTE of the same name, if there is one, and otherwise fails to bind: DuckDB
        # evaluates an AT clause before it looks a name up in the catalog, and ignores the clause on a CTE.
        view, error_text = quote_identifier(name), quote_literal(f"mixclust: {message}")
        guards.append(f"{view} AS NOT MATERIALIZED (FROM {view} AT (VERSION => error({error_text})))")
    return wrap_in_parentheses(Sql(f"WITH {join_with_commas(guards)} FROM {table}")) if guards else table
