"""The `rules` call: short SQL conditions that approximate the clusters, with their fidelity.

A first scan samples the rows, on which `engine.explain.rules` fits a tree. A second scan counts the rows of each leaf.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mixclust_db.encoders.base import SourceColumn
from mixclust_db.encoders.categorical import to_category_strings
from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.cftree.reservoir import ReservoirSampler
from mixclust_db.engine.explain.formatting import format_category, format_number, format_value, join_words
from mixclust_db.engine.explain.rules.splits import Domain
from mixclust_db.engine.explain.rules.tree import Node, Rule, Term, fit_rule_tree
from mixclust_db.engine.model import Model, Models, PartitionKey
from mixclust_db.engine.preprocessing.frequent_values import FrequentValueCounter
from mixclust_db.engine.preprocessing.vocabulary import Vocabulary
from mixclust_db.engine.privacy.row_counts import MIN_ROW_COUNT
from mixclust_db.engine.schema import FeatureSchema
from mixclust_db.engine.utils.arrays import Float64Array, Int64Array
from mixclust_db.io.batch_reader import Chunks
from mixclust_db.io.objects.chunks import concatenate_object_sizes
from mixclust_db.io.partitions import format_partition_key
from mixclust_db.io.rule_variables import (
    PARTITION_COLUMN,
    PlainColumnReader,
    Variable,
    add_decimals,
    list_object_variables,
    list_row_variables,
    list_theme_variables,
)
from mixclust_db.io.schema import SourceSchema
from mixclust_db.operations.base import Call
from mixclust_db.operations.model_scan import ModelScan
from mixclust_db.options import SOURCE_OPTIONS, Options
lazy from mixclust_db.sqlgen.rules import ConditionWriter, build_aggregate_query  # It imports sqlglot.

RULES_SCHEMA = pa.schema(
    {
        "cluster": pa.int32(),
        **dict.fromkeys(("name", "condition"), pa.string()),
        **dict.fromkeys(("n", "precision", "recall"), pa.float64()),
        **dict.fromkeys(("description", "partition", "query"), pa.string()),
    }
)
# The size of each partition's sample. 20,000 rows estimate a share to within 0.7% at 95% confidence.
MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS = 500, 20_000
MAX_SAMPLE_VALUES = 2**22  # 32 MB, which all partitions share.
# A theme puts the whole item list into the query, so it must raise the fidelity by this much. Empirical.
MIN_THEME_GAIN = 0.02


class RuleSet(NamedTuple):
    """The tree of one partition, and the variables that it splits on, by index."""

    tree: Node
    variables: dict[int, Variable]


class _VariableScan[Result](ModelScan[Result]):
    """Reads `variables` beside the features of a model."""

    def __init__(self, models: Models, schema: SourceSchema, options: Options, variables: Sequence[Variable]) -> None:
        super().__init__(models, schema, options)
        self._source_schema, self._options = schema, options
        self._writer = ConditionWriter(options.dialect)
        self._reader = None if options.object_id else PlainColumnReader(variables, schema, self._row_weight)
        self._schema = self._reader.schema if self._reader else models[0].schema

    def _iter_batches(self, chunks: Chunks) -> Iterator[tuple[Model, RowBatch, RowBatch, Int64Array | slice]]:
        """Yield each model, the features and the variables of its rows, and their indices in `chunks`."""
        all_rows = self._reader.read(chunks) if self._reader else None
        for model, features, indices in self._scorer.iter_partitions(chunks):
            if all_rows is None:  # The rows without an id are no object, so they get no weight.
                has_rows = concatenate_object_sizes(chunks)[indices] > 0
                rows = RowBatch(features.numbers, features.category_hashes, has_rows.astype(np.float64))
            else:
                rows = all_rows if isinstance(indices, slice) else all_rows.take(indices)
            yield model, features, rows, indices


class RuleSampler(_VariableScan[Callable[[], "RuleCounter"]]):
    """Samples the variables and the labels of each partition. Its result creates the aggregator of the second scan."""

    def __init__(self, models: Models, schema: SourceSchema, options: Options) -> None:
        if models[0].featurizer:
            self._variables = list_object_variables(models, options.object_id)
        else:
            self._variables = list_row_variables(models, schema)
        super().__init__(models, schema, options, self._variables)
        size = min(max(MAX_SAMPLE_VALUES // (self._schema.width + 1) // len(models), MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS)
        self._samplers: dict[PartitionKey, ReservoirSampler] = defaultdict(
            partial(ReservoirSampler, size, seed=0, shuffled=False)
        )
        self._value_counters: dict[PartitionKey, FrequentValueCounter] = defaultdict(
            partial(FrequentValueCounter, len(self._schema.categorical))
        )

    def _merge_statistics(self, other: Self) -> None:
        for partition_key, sampler in other._samplers.items():
            self._samplers[partition_key].merge(sampler)
            self._value_counters[partition_key].merge(other._value_counters[partition_key])

    def _build_result(self) -> Callable[[], RuleCounter]:
        models = (model for model in self.models if model.partition_key in self._samplers)
        rule_sets = {model.partition_key: rule_set for model in models if (rule_set := self._fit_rules(model))}
        return partial(RuleCounter, self.models, self._source_schema, self._options, rule_sets)

    def _process_batch(self, chunks: Chunks) -> None:
        for model, features, rows, _ in self._iter_batches(chunks):
            self._samplers[model.partition_key].add_lazily(len(rows), partial(self._label_rows, model, features, rows))

    def _label_rows(self, model: Model, features: RowBatch, rows: RowBatch, indices: Int64Array) -> RowBatch:
        """Count the categories of the `rows` at `indices`, and return those rows with their label as a last number."""
        rows = rows.take(indices)
        self._value_counters[model.partition_key].add_batch(rows)
        return replace(rows, numbers=np.vstack([rows.numbers, model.assign_labels(features.take(indices))]))

    def _fit_rules(self, model: Model) -> RuleSet | None:
        """Return the rules of a partition, or None if its sample has no labelled row."""
        sample = self._samplers[model.partition_key].get_sample()
        sample = sample.take(np.flatnonzero((sample.numbers[-1] >= 0) & (sample.row_weights > 0)))
        if not len(sample):
            return None
        vocabulary, max_rules = self._value_counters[model.partition_key].vocabulary, self._options.max_rules
        variables = [variable for variable in self._variables if variable.column.statistic != "items"]
        plain_count = len(variables)
        for variable in self._variables:
            if variable.column.statistic == "items":
                variables += list_theme_variables(variable, model, max_rules)
        variables = [self._calibrate_variable(variable, sample, vocabulary) for variable in variables]
        values = np.array([_get_values(variable, self._schema, sample) for variable in variables])
        values = values.reshape(len(variables), len(sample))
        for variable, row in zip(variables, values, strict=True):
            if (variable.is_share or variable.term) and np.count_nonzero(row > 0) < MIN_ROW_COUNT:
                row[:] = 0  # Its name would disclose a rare category.
        labels, domains = sample.numbers[-1].astype(np.int64), [*map(_get_domain, variables)]
        counts = sorted({plain_count, len(variables)})
        trees = [fit_rule_tree(values[:n], domains[:n], labels, sample.row_weights, max_rules) for n in counts]
        fidelities = [tree.compute_fidelity() for tree in trees]
        tree = trees[-1] if fidelities[-1] >= fidelities[0] + MIN_THEME_GAIN else trees[0]
        indices = sorted({node.split.variable for node in tree.iter_nodes() if node.split})
        has_missing = np.isnan(values).any(axis=1).tolist()
        return RuleSet(tree, {index: replace(variables[index], has_missing=has_missing[index]) for index in indices})

    def _calibrate_variable(self, variable: Variable, sample: RowBatch, vocabulary: Vocabulary) -> Variable:
        """Return `variable` with the categories that are frequent in `sample`, or the decimals of an aggregate."""
        if variable.column.statistic:
            return add_decimals(variable, _get_values(variable, self._schema, sample))
        if variable.column.role != "categorical":
            return variable
        known = sorted(vocabulary.values[self._schema.get_position(variable.column)])
        codes = _get_values(replace(variable, categories=tuple(known)), self._schema, sample)
        counts = np.bincount(codes[codes < len(known)].astype(np.int64), minlength=len(known))
        frequent = (text for text, count in zip(known, counts, strict=True) if count >= MIN_ROW_COUNT)
        return replace(variable, categories=tuple(text for text in frequent if "\0" not in text))  # SQL has no NUL.


class RuleCounter(_VariableScan[pa.Table]):
    """Sums the weights of the rows that satisfy each rule of `rule_sets`, and of the rows of each cluster."""

    def __init__(
        self, models: Models, schema: SourceSchema, options: Options, rule_sets: dict[PartitionKey, RuleSet]
    ) -> None:
        variables = [variable for rule_set in rule_sets.values() for variable in rule_set.variables.values()]
        super().__init__(models, schema, options, variables)
        self._rule_sets = rule_sets
        self._rules = {key: [*rule_set.tree.iter_rules()] for key, rule_set in rule_sets.items()}
        # By rule and label. The last column holds the rows without a cluster.
        self._weights = {
            model.partition_key: np.zeros((len(self._rules[model.partition_key]), model.k + 1))
            for model in models
            if model.partition_key in rule_sets
        }
        # For rows: the spellings that each partition column has in a partition.
        self._partition_values: dict[tuple[PartitionKey, str], set[str | None]] = defaultdict(set)

    def _merge_statistics(self, other: Self) -> None:
        for partition_key, weights in other._weights.items():
            self._weights[partition_key] += weights
        for key, values in other._partition_values.items():
            self._partition_values[key] |= values

    def _build_result(self) -> pa.Table:
        records = [record for model in self.models for record in self._build_records(model)]
        return pa.Table.from_pylist(records, RULES_SCHEMA)

    def _process_batch(self, chunks: Chunks) -> None:
        names = [column.source.name for column in self._scorer.partition_columns if self._reader]
        arrays = {name: pa.concat_arrays([chunk.field(name) for chunk in chunks]) for name in names}
        for model, features, rows, indices in self._iter_batches(chunks):
            if (rule_set := self._rule_sets.get(model.partition_key)) is None:
                continue
            for name, values in arrays.items():
                spellings = to_category_strings(pc.unique(values.take(indices)))
                self._partition_values[model.partition_key, name].update(spellings.to_pylist())
            by_index = {index: _get_values(each, self._schema, rows) for index, each in rule_set.variables.items()}
            weights = self._weights[model.partition_key]
            leaves = np.zeros(len(rows), np.uint8)
            for leaf, mask in enumerate(rule_set.tree.iter_leaf_masks(by_index, np.ones(len(rows), np.bool_))):
                leaves += mask * np.uint8(leaf)
            cells = leaves.astype(np.int32) * (model.k + 1) + model.assign_labels(features) + 1
            sums = np.bincount(cells, rows.weights, weights.size).reshape(weights.shape)
            weights += np.roll(sums, -1, axis=1)

    def _build_records(self, model: Model) -> list[dict[str, Any]]:
        """Return the output rows of a partition, by cluster id and then by descending recall."""
        partition_key = model.partition_key
        if partition_key not in self._rule_sets:
            return []
        variables, weights = self._rule_sets[partition_key].variables, self._weights[partition_key]
        shared = {"partition": format_partition_key(partition_key), "query": self._build_query(variables)}
        partition_tests, cluster_weights = self._write_partition_tests(partition_key), weights.sum(axis=0)
        records = []
        for rule, rule_weights in zip(self._rules[partition_key], weights, strict=True):
            cluster_id, n, matched = int(model.ids[rule.label]), rule_weights.sum(), rule_weights[rule.label]
            tests = [self._writer.write_term(variables[index], term) for index, term in rule.terms.items()]
            record = {
                "cluster": cluster_id,
                "name": model.names.get(cluster_id),
                "condition": " AND ".join([*partition_tests, *tests]) or "TRUE",
                "n": n,
                "precision": matched / n if n else None,
                "recall": matched / cluster_weights[rule.label] if cluster_weights[rule.label] else None,
                "description": _describe_rule(rule, variables),
            }
            records.append(record | shared)
        return sorted(records, key=lambda record: (record["cluster"], -(record["recall"] or 0)))

    def _write_partition_tests(self, partition_key: PartitionKey) -> list[str]:
        if partition_key and self._options.object_id:
            label = format_partition_key(partition_key)
            return [self._writer.write_equality(SourceColumn(PARTITION_COLUMN, "VARCHAR"), [label])]
        return [
            self._writer.write_equality(source, self._partition_values[partition_key, source.name] or [value])
            for (_, source), value in zip(self._scorer.partition_columns, partition_key, strict=True)
        ]

    def _build_query(self, variables: dict[int, Variable]) -> str | None:
        if not self._options.object_id:
            return None
        return build_aggregate_query(self.models, [*variables.values()], self._source_schema, self._options)


def _get_domain(variable: Variable) -> Domain:
    column = variable.column
    if column.role == "categorical":
        return Domain(column.unit, len(variable.categories))
    if variable.term is not None:
        return Domain("integer")
    is_plain_number = column.is_vector or (column.statistic and column.is_temporal)
    return Domain("number" if is_plain_number else column.unit)


def _get_values(variable: Variable, schema: FeatureSchema, rows: RowBatch) -> Float64Array:
    """Return the values of `variable` in `rows`, which have the columns of `schema`, as a `Domain` holds them."""
    column = variable.column
    if column.role == "categorical":
        hashes = rows.category_hashes[schema.get_position(column), np.newaxis]
        slots = Vocabulary((variable.categories,)).lookup_slots(hashes)[0]
        return np.where(slots >= 0, slots, np.nan)
    numbers = rows.numbers[schema.get_slice(column)]
    values: Float64Array = (
        np.einsum("i,ij->j", variable.direction, numbers) if variable.direction else numbers[variable.index]
    )
    if not variable.is_nullable:
        values = np.where(np.isnan(values), 0.0, values)
    if variable.divisor != 1:
        values = values / variable.divisor
    if variable.decimals is not None:
        return values.round(variable.decimals)
    if column.sql_type.startswith("FLOAT") and not (column.statistic or column.encoder):
        # SQL rounds a threshold to a FLOAT. That equals comparing it with the largest number that rounds to the value.
        with np.errstate(invalid="ignore", over="ignore"):
            upper = (values + np.nextafter(values.astype(np.float32), np.float32(np.inf))) / 2
        return np.where(np.isfinite(upper), upper, values)
    return values


def _describe_rule(rule: Rule, variables: dict[int, Variable]) -> str:
    """Return the terms of `rule` in words. Missing values are mentioned only for a variable that has any."""
    return "; ".join(_describe_term(variables[index], term) for index, term in rule.terms.items()) or "all"


def _describe_term(variable: Variable, term: Term) -> str:
    low, high = (_format_bound(variable, bound) if np.isfinite(bound) else None for bound in (term.low, term.high))
    if not term.accepts_values:
        return f"{variable.title} is missing"
    if term.included is not None or term.excluded:
        names = [format_category(variable.categories[code]) for code in sorted(term.included or term.excluded)]
        text = ("is " if term.included else "is not ") + join_words(names, "or")
    elif variable.term is not None and (low or high):
        text = f"{'has' if low else 'lacks'} {format_category(variable.term)}"
    elif low and high:
        text = f"from {low} to {'before' if variable.column.is_date else 'under'} {high}"
    elif low:
        text = f"{low} or later" if variable.column.is_date else f"at least {low}"
    elif high:
        text = f"{'before' if variable.column.is_date else 'under'} {high}"
    else:
        text = "is known"
    return f"{variable.title} {text}{' (or missing)' if term.accepts_missing and variable.has_missing else ''}"


def _format_bound(variable: Variable, bound: float) -> str:
    if variable.is_share:
        return f"{100 * bound:.12g}%"
    if (unit := _get_domain(variable).unit) in ("number", "integer"):
        return f"{bound:.0f}" if bound.is_integer() and abs(bound) < 10_000 else format_number(bound, digits=14)
    return format_value(bound, unit).removesuffix(" 00:00:00")


CALLS = (
    Call(
        name="rules",
        arguments=("model", "source"),
        options=("max_rules", "dialect", *SOURCE_OPTIONS),
        summary="A few short SQL conditions that approximate the clusters, with their precision and recall.",
        example="FROM mixclust.rules('segments', 'customers')",
        schema=RULES_SCHEMA,
        aggregator=RuleSampler,
        scan_count=2,
    ),
)
