"""Validate a user's table name or SELECT, and convert it to a relation in a dialect."""

from itertools import accumulate

import sqlglot
from sqlglot import Token, TokenType, exp
from sqlglot.errors import SqlglotError

from mixclust_db.errors import MixclustError
from mixclust_db.sqlgen.dialects import Dialect

_QUERY_STARTS = (TokenType.SELECT, TokenType.WITH, TokenType.FROM, TokenType.VALUES, TokenType.L_PAREN)
_DEPTH_CHANGE = {TokenType.L_PAREN: 1, TokenType.R_PAREN: -1}
_FILE_SUFFIXES = (".parquet", ".csv", ".tsv", ".json", ".gz", ".zst")


def _split_tokens(text: str, dialect: Dialect) -> list[Token]:
    """Return the tokens of `text` without trailing semicolons, or none if it cannot be tokenized."""
    try:
        tokens = sqlglot.tokenize(text, dialect.name)
    except SqlglotError:
        return []
    while tokens and tokens[-1].token_type == TokenType.SEMICOLON:
        tokens.pop()
    return tokens


def is_query(text: str, dialect: Dialect) -> bool:
    """Return whether `text` starts like a query, and not like a qualified name such as values.t."""
    tokens = _split_tokens(text, dialect)
    return len(tokens) > 1 and tokens[0].token_type in _QUERY_STARTS and tokens[1].token_type != TokenType.DOT


def parse_relation(text: str, dialect: Dialect, argument: str = "source") -> str:
    """Return the table name, file name or SELECT `text` as SQL that can follow FROM.

    A SELECT is kept as it was written, after a check that it is one statement. `argument` names `text` in errors.
    """
    if is_query(text, dialect):
        tokens = _split_tokens(text, dialect)
        depths = list(accumulate(_DEPTH_CHANGE.get(token.token_type, 0) for token in tokens))
        if min(depths) < 0 or depths[-1] or any(token.token_type == TokenType.SEMICOLON for token in tokens):
            raise MixclustError(f"{argument} must be one SELECT, with balanced parentheses and no second statement.")
        return f"({text[: tokens[-1].end + 1]})"
    if dialect.name == "duckdb" and text.lower().endswith(_FILE_SUFFIXES):
        return dialect.render(dialect.build_string(text))
    return dialect.render(parse_table_name(text, dialect, argument))


def parse_table_name(text: str, dialect: Dialect, argument: str) -> exp.Table:
    """Parse a possibly qualified name such as `shop."Customers"`. Raises, naming `argument`, for any other `text`."""
    try:
        statements = sqlglot.Dialect.get_or_raise(dialect.name).parse_into(exp.Table, text)
    except SqlglotError:
        statements = []
    table = statements[0] if len(statements) == 1 else None
    if isinstance(table, exp.Table) and "\0" not in text:
        parts = {key: value for key, value in table.args.items() if value}
        if dialect.name == "snowflake" and "catalog" in parts:
            parts.setdefault("db", exp.to_identifier("PUBLIC"))  # Snowflake defines db..t as db.PUBLIC.t.
        is_complete = "this" in parts and ("db" in parts or "catalog" not in parts)
        if is_complete and all(isinstance(part, exp.Identifier) for part in parts.values()):
            return exp.Table(**{key: exp.to_identifier(part.name, quoted=part.quoted) for key, part in parts.items()})
    example = dialect.render(dialect.build_identifier("Net sales"))
    raise MixclustError(
        f"{argument} must name a table as {dialect.name} SQL does, such as shop.customers or {example}, "
        f"but it is {text[:80]!r}."
    )
