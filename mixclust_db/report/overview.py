"""Summarise a model in a few lines, for a terminal or a notebook."""

from collections import Counter
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from mixclust_db.engine.explain.formatting import format_quantity
from mixclust_db.engine.model import Model, Models
from mixclust_db.errors import escape_control_characters
from mixclust_db.operations.clusters import list_clusters
from mixclust_db.operations.features import list_features
from mixclust_db.operations.stability import list_model_stability

# Together they fill about one screen.
MAX_LISTED_CLUSTERS = 50
MAX_LISTED_NOTES = 8
_COLUMN_FORMATS = {"partition": "", "cluster": "", "name": "", "n": ",.0f", "share": ".1%", "description": ""}


class Overview(NamedTuple):
    """A title, a table of the first clusters, and notes."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    remarks: Sequence[str]

    def to_text(self) -> str:
        """Return the overview for a terminal, with control characters escaped."""
        lines = [self.title, *(f"  {'  '.join(row)}" for row in self.rows), *self.remarks]
        return "\n".join(map(escape_control_characters, lines))

    def to_html(self) -> str:
        """Return the overview as an HTML fragment for a notebook."""

        def format_row(tag: str, values: Sequence[str]) -> str:
            cells = (f'<{tag} style="text-align: left">{escape(value)}</{tag}>' for value in values)
            return f"<tr>{''.join(cells)}</tr>"

        rows = "".join(format_row("td", row) for row in self.rows)
        notes = "".join(f"<p>{escape(note)}</p>" for note in self.remarks)
        # The classes prevent a notebook from rendering text between dollar signs as a formula.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(self.title)}</b></p>'
            f"<table><thead>{format_row('th', self.header)}</thead><tbody>{rows}</tbody></table>{notes}</div>"
        )


def build_overview(models: Models, with_stability: bool = False) -> Overview:
    """Return the overview of `models`, the partitions of one model table. Columns that are all NULL are omitted.

    `with_stability` adds that column for a model without partitions, which takes up to a second.
    """
    options = models[0].options
    clusters = list_clusters(options, models)
    header = [name for name in _COLUMN_FORMATS if clusters[name].null_count < len(clusters)]
    rows = [
        ["" if row[name] is None else format(row[name], _COLUMN_FORMATS[name]) for name in header]
        for row in clusters.select(header).slice(0, MAX_LISTED_CLUSTERS).to_pylist()
    ]
    if with_stability and not options.partition_by and can_show_stability(models[0]):
        header.insert(-1, "stability")
        for row, result in zip(rows, list_model_stability(options, models).to_pylist(), strict=False):
            row.insert(-1, f"{result['stability']:.2f} {result['status']}" if result["status"] else "")
    labelled_count = sum(model.summary.n_rows - model.summary.n_unlabelled for model in models)
    size = format_count(labelled_count, "object" if options.object_id else "row")
    partitions = f" in {format_count(len(models), 'group')}" if options.partition_by else ""
    title = f"{format_count(len(clusters), 'cluster')} of {size}{partitions} ({options.method_name})"
    notes = []
    if len(clusters) > len(rows):
        notes.append(f"... and {format_count(len(clusters) - len(rows), 'more cluster')}")
    if any(model.sizes_estimated for model in models):
        notes.append("The sizes are estimates.")
    return Overview(title, header, rows, notes + collect_notes(models))


def can_show_stability(model: Model) -> bool:
    """Return whether `model` has several clusters, whose stability it can estimate without a source."""
    return model.k > 1 and not model.options.method_spec.needs_object_rows


def collect_notes(models: Models) -> list[str]:
    """Return the notes of the fit, and one for each column that it ignored although no option excluded it."""
    options = models[0].options
    excluded = {
        name.lower() for name in (*options.exclude, *options.object_id, *options.partition_by, options.row_weight or "")
    }
    included = {name.lower() for name in options.include}
    partition_counts = Counter(
        (row["name"], row["reason"])
        for row in list_features(options, models).select(["name", "role", "reason"]).to_pylist()
        if row["role"] == "ignored" and row["name"].lower() not in excluded
        if not included or row["name"].lower() in included
    )
    notes = [note for model in models for note in model.notes]
    for (name, reason), count in partition_counts.items():
        scope = f" in {count:,} of {len(models):,} groups" if count < len(models) else ""
        notes.append(f"Ignored '{name}'{scope}: {reason}.")
    notes = list(dict.fromkeys(notes))
    if (omitted_count := len(notes) - MAX_LISTED_NOTES) > 0:
        notes[MAX_LISTED_NOTES:] = [f"... and {omitted_count:,} more; info and features list them all."]
    return notes


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun` in the singular or plural, such as "1,000 rows"."""
    return format_quantity(f"{count:,}", noun)
