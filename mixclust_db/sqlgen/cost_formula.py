"""The scoring formula of engine/scoring/cost_model.py for one model, as the steps of a `SelectBuilder`."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple, cast

import numpy as np
from sqlglot import exp

from mixclust_db.encoders.arrow_decoding import MAX_MAGNITUDE
from mixclust_db.engine.model import Model
from mixclust_db.engine.preprocessing.asinh_transform import MAX_ASINH_INPUT, standardize_values
from mixclust_db.engine.scoring import kernels
from mixclust_db.engine.scoring.cost_model import CostModel
from mixclust_db.engine.utils.arrays import Float64Array, Int64Array
from mixclust_db.errors import MixclustError
from mixclust_db.sqlgen.column_values import MIN_MAGNITUDE, RowFeatures, is_within
from mixclust_db.sqlgen.dialects import POSTGRES
from mixclust_db.sqlgen.expressions import (
    add_constant,
    build_binary,
    build_call,
    build_case,
    build_double,
    build_fragment,
    build_integer,
    build_least,
    build_quotient,
    build_sum,
    is_not_null,
    join_operands,
    scale_by_constant,
)

MAX_COST = 1e300  # Below the float64 maximum, because an overflow is an error in some dialects.
# An array lookup is PostgreSQL's most expensive operation here, so adjacent categorical columns share one, up to this
# many combinations of their values. Empirical: it trades lookups against the length of the SQL.
MAX_COMBINATIONS = 128


class _CategoryGroup(NamedTuple):
    """Categorical columns with one code for each combination of their values. Code 1 means that all are missing."""

    code: exp.Expr
    slots: list[Int64Array]  # For each column, the result of `CostFormula._list_slots`.

    def build_lookup_table(self, value_by_slot: Float64Array) -> Float64Array:
        """Return, for each code, the sum over the columns of `value_by_slot` (n_categories,)."""
        padded = np.append(value_by_slot, 0.0)  # Slot -1 adds 0.
        return np.ravel(reduce(np.add.outer, [padded[slots] for slots in self.slots[::-1]]))


def get_cost_model(model: Model) -> CostModel:
    """Return the clustering of `model`. Raises if its method cannot be exported as SQL."""
    if not model.options.method_spec.supports_sql:
        raise MixclustError(
            f"Method '{model.options.method_name}' compares every value of an object with every value of a centre, "
            "which has no plain SQL; score it with predict in DuckDB, or fit with the default method."
        )
    return cast(CostModel, model.clustering)


class CostFormula:
    """Adds the steps that find a row's cheapest cluster, and builds the outputs of `predict` from them.

    Attributes:
        scaled_numbers: A reference to each standardized number that the model uses.
        position: A reference to the cluster's label plus 1, which is NULL for a row without any usable value.
    """

    def __init__(self, features: RowFeatures, model: Model, partition: int | None) -> None:
        """`partition` is the index of `model` in a partitioned model table, and otherwise None."""
        self._cost_model, self._model, self._features = get_cost_model(model), model, features
        self._dialect = features.builder.dialect
        self._add_column = add_column = partial(features.builder.add_column, partition=partition)
        centres = self._cost_model.centre
        self._centres = np.where(np.abs(centres) > MIN_MAGNITUDE, centres, 0.0)

        # 1. Standardize the numbers, and replace the categories by codes.
        self.scaled_numbers = [
            add_column("scaled", f"z{index}", number, is_double=True)
            for index, number in enumerate(self._standardize_numbers(), 1)
        ]
        self._category_groups = [
            self._add_category_group(f"code{index}", columns)
            for index, columns in enumerate(self._group_categorical_columns(), 1)
        ]

        # 2. Compute each cluster's cost, and choose the first cluster with the lowest.
        marginal_terms, residual_terms, self._mass_cost = self._cost_model.get_numeric_terms()
        self._marginal_terms, self._residual_terms = marginal_terms, residual_terms
        self._residuals = {
            index: add_column("residuals", f"residual{index + 1}", self._build_residual(index), is_double=True)
            for index in np.flatnonzero((self._cost_model.parents != kernels.NO_PARENT).any(axis=1)).tolist()
        }
        self._costs = [
            add_column("costs", f"cost{label + 1}", self._build_cost(label), is_double=True) for label in range(model.k)
        ]
        lowest_cost = build_case([(self._has_usable_value(), build_least(self._costs))])
        self._lowest_cost = add_column("lowest", "lowest_cost", lowest_cost)
        branches = [(cost, build_integer(position)) for position, cost in enumerate(self._costs, 1)]
        self.position = add_column("choice", "position", build_case(branches, operand=self._lowest_cost))

        # 3. Subtract that cluster's centre.
        self._differences = []
        for index, (number, coordinates) in enumerate(zip(self.scaled_numbers, self._centres.T, strict=True), 1):
            difference = build_binary(exp.Sub, number, self._select_by_cluster(coordinates))
            self._differences.append(add_column("differences", f"difference{index}", difference, is_double=True))

    def build_cluster_id(self) -> exp.Expr:
        """Return the output `cluster`."""
        ids = enumerate(self._model.ids, 1)
        branches = [(build_integer(position), build_integer(cluster_id)) for position, cluster_id in ids]
        return build_case(branches, operand=self.position)

    def build_distance(self) -> exp.Expr:
        """Return the output `distance`."""
        weights = np.tile(self._cost_model.numeric_weight, (self._cost_model.k, 1))
        distance_sq = self._sum_cluster_terms(weights, self._cost_model.category_distance_sq)
        return self._mask_unassigned(build_call("SQRT", distance_sq))

    def build_confidence(self) -> exp.Expr:
        """Return the output `confidence`."""
        return self._mask_unassigned(build_quotient(build_double(1), build_sum(self._build_odds())))

    def build_cluster_name(self) -> exp.Expr:
        """Return the output `name`."""
        names = enumerate(map(self._model.names.get, self._model.ids.tolist()), 1)
        branches = [
            (build_integer(position), self._dialect.build_string(name)) for position, name in names if name is not None
        ]
        return build_case(branches, exp.cast(exp.Null(), "text"), operand=self.position)

    def build_probabilities(self) -> exp.Expr:
        """Return the output `probabilities`."""
        odds, ids = self._build_odds(), self._model.ids.tolist()
        total = self._add_column("differences", "total_odds", build_sum(odds))
        probabilities = {ids[label]: build_quotient(odds[label], total) for label in self._model.id_order}
        return self._mask_unassigned(self._dialect.build_integer_map(probabilities))

    def _build_odds(self) -> list[exp.Expr]:
        """Return exp(lowest cost - cost) by label. As in the kernel, it is 0 where EXP might underflow."""
        min_exponent, odds = build_double(-kernels.MAX_COST_DIFFERENCE), []
        for cost in self._costs:
            exponent = build_binary(exp.Sub, self._lowest_cost, cost)
            is_significant = build_binary(exp.GT, exponent, min_exponent)
            odds.append(build_case([(is_significant, build_call("EXP", exponent))], build_double(0)))
        return odds

    def build_outlier_flag(self) -> exp.Expr:
        """Return the output `is_outlier`."""
        cost_model = self._cost_model
        outlier_score = self._sum_cluster_terms(cost_model.outlier_precision, cost_model.outlier_category_cost)
        threshold = self._select_by_cluster(cost_model.outlier_threshold)
        return self._mask_unassigned(build_binary(exp.GT, outlier_score, threshold))

    def _mask_unassigned(self, value: exp.Expr) -> exp.Expr:
        return build_case([(is_not_null(self.position), value)])

    def _has_usable_value(self) -> exp.Expr:
        conditions = [
            *map(is_not_null, self.scaled_numbers),
            *(build_binary(exp.GT, group.code, build_integer(1)) for group in self._category_groups),
        ]
        return join_operands(exp.Or, conditions) if conditions else exp.false()

    def _standardize_numbers(self) -> list[exp.Expr]:
        scaler, cost_model = self._model.scaler, self._cost_model
        factors = [cost_model.precision.ravel(), cost_model.outlier_precision.ravel(), cost_model.numeric_weight]
        factors.append(cost_model.residual_terms[1].ravel())
        max_scaled = min(MAX_MAGNITUDE, math.sqrt(MAX_COST / np.concatenate(factors).max(initial=1.0)))
        max_scaled /= 1 + np.abs(cost_model.slopes).sum(axis=1).max(initial=0)
        return [
            self._standardize_number(self._features.get_dimension(self._model.schema, dimension), transform, max_scaled)
            for dimension, transform in zip(scaler.used_dimensions, scaler.transforms, strict=True)
        ]

    def _standardize_number(self, number: exp.Expr, transform: Float64Array, max_scaled: float) -> exp.Expr:
        """Return `standardize_values` of `number`, clipped to about `max_scaled`, and NULL if it is not finite."""
        median, asinh_scale, shift, gain = map(float, transform)
        centred, source_scale = add_constant(number, -median), asinh_scale or 1 / gain
        if asinh_scale:
            argument = exp.Paren(this=scale_by_constant(centred, 1 / asinh_scale))
            centred = self._dialect.fill_template(self._dialect.asinh, argument)
        # Values that would overflow or underflow get the constant result for the bound, or for 0.
        bound = min(MAX_MAGNITUDE, source_scale * (MAX_ASINH_INPUT if asinh_scale else max_scaled))
        constants = np.empty(3)
        standardize_values(np.array([-bound, 0.0, bound]), transform, constants)
        at_lower_bound, at_zero, at_upper_bound = map(build_double, constants)
        is_positive = build_binary(exp.GT, number, build_integer(0))
        branches = [
            (is_within(number, bound), scale_by_constant(add_constant(centred, -shift), gain)),
            (is_within(number), build_case([(is_positive, at_upper_bound)], at_lower_bound)),
        ]
        if abs(median) < source_scale * 1e-30:  # Otherwise, subtracting the median absorbs a tiny value.
            branches.insert(0, (is_within(number, max(source_scale * MIN_MAGNITUDE, 1e-300)), at_zero))
        return build_case(branches)

    def _list_slots(self, column_index: int) -> Int64Array:
        """Return a used column's slots: -1 for missing, -1 for rare if the fit saw any, then each category's."""
        scaler = self._model.scaler
        n_slotless = 1 + int(scaler.has_rare[scaler.used_categorical[column_index]])
        return np.append([-1] * n_slotless, np.arange(*scaler.offsets[column_index : column_index + 2]))

    def _group_categorical_columns(self) -> list[list[int]]:
        """Return the indices of the used categorical columns, in groups that share a lookup."""
        groups: list[list[int]] = []
        n_combinations = 1
        for column_index in range(len(self._model.scaler.used_categorical)):
            n_states = len(self._list_slots(column_index))
            n_combinations *= n_states
            if not groups or self._dialect is not POSTGRES or n_combinations > MAX_COMBINATIONS:
                groups.append([])
                n_combinations = n_states
            groups[-1].append(column_index)
        return groups

    def _add_category_group(self, name: str, column_indices: Sequence[int]) -> _CategoryGroup:
        """Add the working column `name`: a mixed-radix number, counted from 1, with a digit for each column."""
        model, scaler = self._model, self._model.scaler
        counts = model.clusters.counts.sum(axis=0)[scaler.known_slots]
        all_slots = [self._list_slots(column_index) for column_index in column_indices]
        digits: list[exp.Expr] = []
        stride = 1
        for column_index, slots in zip(column_indices, all_slots, strict=True):
            categories, first_code = scaler.values[column_index], 0 if digits else 1
            codes = [build_integer(stride * state + first_code) for state in range(len(slots))]
            n_slotless = len(slots) - len(categories)
            by_frequency = np.argsort(-counts[slots[n_slotless:]], kind="stable")  # CASE tests its branches in order.
            results = [(categories[index], codes[n_slotless + index]) for index in by_frequency]
            matcher = self._features.get_category(model.schema.categorical[scaler.used_categorical[column_index]])
            digits.append(matcher.map_categories(results, unknown=codes[n_slotless - 1], missing=codes[0]))
            stride *= len(slots)
        return _CategoryGroup(self._add_column("scaled", name, build_sum(digits)), all_slots)

    def _build_residual(self, index: int) -> exp.Expr:
        """Return the residual of the used dimension `index`, which is NULL if the dimension or a parent is."""
        parents, slopes = self._cost_model.parents[index], self._cost_model.slopes[index]
        predictions = [
            scale_by_constant(self.scaled_numbers[int(parent)], -slope)
            for parent, slope in zip(parents, slopes, strict=True)
            if parent != kernels.NO_PARENT
        ]
        return build_sum([self.scaled_numbers[index], *predictions])

    def _build_cost(self, label: int) -> exp.Expr:
        """Return the cost of the cluster `label`.

        The constant term includes every offset and a missing number subtracts its own, which saves an addition for
        each number that is present.
        """
        cost_model, terms = self._cost_model, []
        for index, number in enumerate(self.scaled_numbers):
            centre, precision, offset = self._residual_terms[:, label, index]
            if not (precision or offset):
                continue
            variants = [_build_weighted_square(self._residuals.get(index, number), centre, precision)]
            if index in self._residuals:
                centre, precision, marginal_offset = self._marginal_terms[:, label, index]
                variants.append(
                    add_constant(_build_weighted_square(number, centre, precision), marginal_offset - offset)
                )
            terms.append(build_call("COALESCE", *variants, build_double(-offset)))
        for index, limit in zip(cost_model.mass_dimensions.astype(int), cost_model.mass_limits, strict=True):
            is_in_mass = build_binary(exp.LT, self.scaled_numbers[index], build_double(limit))
            terms.append(build_case([(is_in_mass, build_double(self._mass_cost[label, index]))], build_double(0)))
        for group in self._category_groups:
            category_costs = group.build_lookup_table(cost_model.category_cost[label])
            if category_costs.any():
                terms.append(self._build_lookup(group.code, category_costs))
        constant = build_double(cost_model.bias[label] + self._residual_terms[2, label].sum())
        return build_sum([*terms, self._dialect.cast_to_double(constant)])

    def _sum_cluster_terms(self, factors: Float64Array, value_by_slot: Float64Array) -> exp.Expr:
        """Sum the weighted squared differences and the category values, with the parameters of the row's cluster.

        `factors` has shape (k, n_used_dimensions), and `value_by_slot` (k, n_categories).
        """
        terms = [
            _build_square(self._select_by_cluster(factor_by_cluster), difference)
            for difference, factor_by_cluster in zip(self._differences, factors.T, strict=True)
            if factor_by_cluster.any()
        ]
        for group in self._category_groups:
            table = np.column_stack([group.build_lookup_table(values) for values in value_by_slot])  # (n_codes, k)
            if table.any():
                row_index = build_binary(exp.Sub, group.code, build_integer(1))
                row_offset = build_binary(exp.Mul, row_index, build_integer(self._cost_model.k))
                terms.append(self._build_lookup(build_binary(exp.Add, row_offset, self.position), table.ravel()))
        return build_sum(terms) if terms else self._dialect.cast_to_double(build_double(0))

    def _select_by_cluster(self, values: Float64Array) -> exp.Expr:
        """Return the entry of `values` (k,) for the row's cluster."""
        return self._build_lookup(self.position, values) if np.ptp(values) else build_double(values[0])

    def _build_lookup(self, position: exp.Expr, table: Float64Array) -> exp.Expr:
        """Return the entry of the constant `table` at `position`, which counts from 1."""
        dialect = self._dialect
        if dialect.constant_array is None:
            indices = np.flatnonzero(table).tolist()
            branches = [(build_integer(index + 1), build_double(table[index])) for index in indices]
            return build_case(branches, dialect.cast_to_double(build_integer(0)), operand=position)
        elements = ", ".join(build_double(value).name for value in table)
        return dialect.get_element(build_fragment(dialect.constant_array.format(elements)), position)


def _build_weighted_square(value: exp.Expr, centre: float, precision: float) -> exp.Expr:
    """Return `precision * (value - centre) ** 2`."""
    difference = add_constant(value, -centre if abs(centre) > MIN_MAGNITUDE else 0.0)
    return join_operands(exp.Mul, [build_double(precision), difference, difference])


def _build_square(factor: exp.Expr, difference: exp.Expr) -> exp.Expr:
    """Return `factor * difference ** 2`, or 0 where `difference` is NULL."""
    return build_call("COALESCE", join_operands(exp.Mul, [factor, difference, difference]), build_double(0))
