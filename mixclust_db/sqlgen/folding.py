"""The string folding of engine/utils/folding.py in SQL."""

from collections.abc import Iterable

from sqlglot import exp

from mixclust_db.engine.utils.folding import SPACES, fold_string, list_unfolded_letters
from mixclust_db.sqlgen.dialects import Dialect

# CHR needs no escape sequence, and works in a PostgreSQL database of any Latin encoding.
_SPACES = " || ".join("' '" if space == " " else f"CHR({ord(space)})" for space in SPACES)
_TRIM_FUNCTIONS = dict.fromkeys(("postgres", "redshift", "spark", "databricks"), "BTRIM")
_LOWER_TEMPLATES = {
    "postgres": 'LOWER({0} COLLATE "C")',  # Only ASCII. Any other collation would depend on the server's locale.
    **dict.fromkeys(("spark", "databricks"), "LOWER(REPLACE({0}, 'İ', 'i'))"),  # LOWER makes two code points of İ.
}


def trim_text(dialect: Dialect, text: exp.Expr) -> exp.Expr:
    """Return the string `text` without surrounding SPACES."""
    template = f"{_TRIM_FUNCTIONS.get(dialect.name, 'TRIM')}({{0}}, {_SPACES})"
    if dialect.name == "duckdb":  # Its TRIM of given characters is three times as slow as this test of both ends.
        is_trimmed = "ASCII({0}) BETWEEN 33 AND 159 AND ASCII(RIGHT({0}, 1)) BETWEEN 33 AND 159"
        template = f"CASE WHEN {is_trimmed} THEN {{0}} ELSE {template} END"
    return dialect.fill_template(template, text)


def fold_text(dialect: Dialect, text: exp.Expr, known_values: Iterable[str]) -> exp.Expr:
    """Return the string `text`, folded for a comparison with the folded `known_values`."""
    # LOWER differs between databases outside ASCII, so TRANSLATE first folds the letters that can decide a match.
    letters = list_unfolded_letters("".join(fold_string(value) for value in known_values if not value.isascii()))
    text = trim_text(dialect, text)
    if letters:
        text = dialect.fill_template(
            "TRANSLATE({0}, {1}, {2})", text, dialect.build_string(letters), dialect.build_string(fold_string(letters))
        )
    return dialect.fill_template(_LOWER_TEMPLATES.get(dialect.name, "LOWER({0})"), text)
