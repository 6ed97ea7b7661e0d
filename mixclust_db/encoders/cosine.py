"""Embeddings by their direction: vectors of unit length, whose squared distance is twice their cosine distance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np
lazy from sqlglot import exp

from mixclust_db.encoders.base import ArrowInput, SourceColumn, SqlBuilder, SqlInput, get_fitted_source
from mixclust_db.encoders.column_names import split_name
from mixclust_db.encoders.sample import ValueSample
from mixclust_db.encoders.vector import VectorEncoder
from mixclust_db.engine.explain.formatting import format_number
from mixclust_db.engine.schema import Column
from mixclust_db.engine.utils.arrays import Float64Array
from mixclust_db.options import EncoderSpec

# The thresholds for inference are empirical. They trade missed embeddings against measurements that lose their size.
MIN_NAMED_WIDTH = 8  # A shorter "embedding", such as the output of UMAP, holds positions.
MIN_UNNAMED_WIDTH = 32
MIN_SIGN_SHARE = 0.3  # Of each sign among the elements. Measurements and counts mostly have one.
MAX_AUTOCORRELATION = 0.3  # Between adjacent elements. It is higher in a time series or a spectrum.
MAX_SQUARED_NORM = 1e280  # Beyond it, and below its inverse, a vector counts as missing.
MAX_SQL_TERMS = 24  # In one sum, because engines limit the depth of an expression.
_EMBEDDING_WORDS = frozenset(("embedding", "embeddings", "embed", "emb"))


@dataclass(frozen=True)
class CosineEncoder(VectorEncoder):
    """A list of numbers divided by its length. A zero vector, or one with a missing element, is missing."""

    name = "cosine"
    spec_examples = ("cosine",)

    @classmethod
    def create_column(cls, source: SourceColumn) -> None:
        return None

    @classmethod
    def declare_column(cls, source: SourceColumn, spec: EncoderSpec) -> Column:
        return replace(VectorEncoder.declare_column(source, spec), encoder=cls())

    @classmethod
    def infer_column(cls, column: Column, sample: ValueSample) -> Column:
        if not (column.is_vector and column.is_scaled) or column.width < MIN_NAMED_WIDTH:
            return column
        if _EMBEDDING_WORDS.intersection(split_name(column.name)):
            return replace(column, encoder=cls(), reason="it is named like an embedding")
        if column.width >= MIN_UNNAMED_WIDTH and cls()._has_embedding_values(column, sample):
            return replace(column, encoder=cls(), reason="its lists look like embeddings")
        return column

    def _has_embedding_values(self, column: Column, sample: ValueSample) -> bool:
        """Return whether the elements have both signs, and are unrelated to their neighbours."""
        source = get_fitted_source(column)
        n_vectors = n_negative = n_positive = autocorrelation_sum = 0.0
        for lists in sample.get_values(column.name).chunks:
            vectors = self.encode(column, [ArrowInput(source, lists)]).T
            vectors = vectors[~np.isnan(vectors[:, 0])]
            n_vectors += len(vectors)
            n_negative += np.count_nonzero(vectors < 0)
            n_positive += np.count_nonzero(vectors > 0)
            autocorrelation_sum += np.einsum("ij,ij->", vectors[:, 1:], vectors[:, :-1])
        has_both_signs = min(n_negative, n_positive) > MIN_SIGN_SHARE * n_vectors * column.width
        return has_both_signs and bool(abs(autocorrelation_sum) < MAX_AUTOCORRELATION * n_vectors)

    def encode(self, column: Column, inputs: Sequence[ArrowInput]) -> Float64Array:
        vectors = super().encode(column, inputs)
        norms_sq = np.einsum("ij,ij->j", vectors, vectors)
        is_valid = (norms_sq >= 1 / MAX_SQUARED_NORM) & (norms_sq <= MAX_SQUARED_NORM)
        directions: Float64Array = vectors / np.sqrt(np.where(is_valid, norms_sq, np.nan))
        return directions

    def to_sql(self, column: Column, inputs: Sequence[SqlInput], sql: SqlBuilder) -> list[exp.Expr]:
        lists = inputs[0]._replace(expression=sql.share_expression(inputs[0].expression))
        elements = super().to_sql(column, [lists], sql)
        terms = [sql.build_expression("{0} * {0}", element) for element in elements]
        while len(terms) > 1:
            terms = [
                sql.build_expression(" + ".join(f"{{{index}}}" for index in range(len(group))), *group)
                for group in batched(terms, MAX_SQL_TERMS, strict=False)
            ]
        template = "CASE WHEN {0} BETWEEN {1} AND {2} THEN SQRT({0}) END"
        norm = sql.build_expression(template, sql.share_expression(terms[0]), 1 / MAX_SQUARED_NORM, MAX_SQUARED_NORM)
        norm = sql.share_expression(norm)
        return [sql.build_expression("{0} / {1}", element, norm) for element in elements]

    def describe_mean(self, name: str, mean: Float64Array, overall_mean: Float64Array) -> str:
        """Name the two elements that differ most. The length of `mean` is the rows' mean similarity to it."""
        differences = mean - overall_mean
        indices = np.argsort(-np.abs(differences), kind="stable")[:2].tolist()
        axes = " and ".join(f"{'-' if differences[index] < 0 else '+'}[{index + 1}]" for index in indices)
        similarity = format_number(float(np.linalg.norm(mean)), digits=2)
        return f"{name} points toward {axes} (mean cosine similarity {similarity} to the centre)"
