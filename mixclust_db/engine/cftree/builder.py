"""Building the CF-tree from a stream of batches, in one pass and bounded memory."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.cftree.cf import CF
from mixclust_db.engine.cftree.leaf_sample import NO_ENTRY, LeafSampler, choose_sample_size
from mixclust_db.engine.cftree.rebuild import CFTreeParameters, compute_entry_limit, condense_entries
from mixclust_db.engine.cftree.reservoir import ReservoirSampler
from mixclust_db.engine.cftree.router import Router
from mixclust_db.engine.cftree.summary import ScanSummary, compute_integer_uniqueness, compute_sample_quantiles
from mixclust_db.engine.preprocessing.column_selection import select_columns
from mixclust_db.engine.preprocessing.column_statistics import ColumnStatistics
from mixclust_db.engine.preprocessing.frequent_values import FrequentValueCounter
from mixclust_db.engine.preprocessing.saliency import compute_saliency
from mixclust_db.engine.preprocessing.scaler import FeatureScaler, fit_scalers
from mixclust_db.engine.privacy.row_counts import count_sampled_rows
from mixclust_db.engine.schema import FeatureSchema
from mixclust_db.engine.utils.arrays import Float32Array, Int32Array, Int64Array, divide_or_zero
from mixclust_db.engine.utils.sorting import order_by_content, reorder_rows, sort_columns_by_shape
from mixclust_db.engine.utils.threads import ONE_BLAS_THREAD
from mixclust_db.options import Options

# A source of up to this many rows arrives as one batch and is sorted, so that its order does not affect the model.
MAX_ORDER_INDEPENDENT_ROWS = 100_000
ROUNDING_DISTANCE_SQ = 1e-10  # The squared distance between z-scored rows that float32 rounding explains.

# The constants below are empirical. Larger counts cost time and memory, and give a more accurate tree.
QUANTILE_SAMPLE_SIZE = 6_000
MIN_UNSORTED_SAMPLE_SIZE = 32_768
MIN_SEED_COUNT = 1024
MIN_PENDING_ROWS, MAX_PENDING_ROWS, MAX_PENDING_VALUES = 8_192, 65_536, 2**23
# In a full tree, the absorption radius is estimated on this many rows, as a multiple of a quantile of their distances.
PROBE_ROW_COUNT, RADIUS_QUANTILE, RADIUS_SQ_FACTOR = 768, 0.99, 1.25
# A leaf node is overloaded if it receives more than this multiple of its share of a batch, plus this many rows.
OVERLOAD_FACTOR, OVERLOAD_SLACK_ROWS = 2.5, 32
# Noise is sought in this many sampled rows, again when the row count has grown by this factor.
SALIENCY_ROW_COUNT, SALIENCY_GROWTH_FACTOR = 1024, 8
MIN_NOISE_COLUMNS, NOISE_WEIGHT_FACTOR = 4, 0.1  # The tree resolves fewer such columns at their full weight.
ACCUMULATOR_COUNT = 16  # Rows are summed into several CFs, because additions to one would depend on each other.


def choose_max_sorted_rows(options: Options) -> float:
    """Return the size up to which a source is sorted. A sample is drawn by position, so sorting it gains nothing."""
    if not options.sample:
        return MAX_ORDER_INDEPENDENT_ROWS
    # Far fewer rows than a requested count are the whole source.
    return min(max(MIN_UNSORTED_SAMPLE_SIZE, 0.9 * options.sample), MAX_ORDER_INDEPENDENT_ROWS)


class Routing(NamedTuple):
    """The leaf entry (n,) of each row of a batch in the tree of `router`, and the squared distance (n,) to it."""

    router: Router
    entries: Int32Array
    distance_sq: Float32Array


class CFTreeBuilder:
    """Takes batches with `add`, and returns their `ScanSummary` from `finish`.

    A row that is near a leaf entry is absorbed at once. The others are buffered, and are inserted together when the
    buffer is full: a random subset of them, the seeds, become entries, the scalers are refitted, the entries are
    condensed to `max_leaves`, and the remaining rows are routed through the new tree.
    """

    def __init__(self, schema: FeatureSchema, options: Options, sample_size: int = 0) -> None:
        """Create an empty tree. `sample_size` is the minimum size of the row sample that `finish` returns."""
        seed = options.effective_seed if options.method_spec.uses_seed else 0
        self.schema, self._has_row_weights = schema, bool(options.row_weight)
        self._parameters = CFTreeParameters.from_options(options, schema)
        self._large_source_parameters = CFTreeParameters.from_options(options, schema, is_large_source=True)
        self._options = options
        self._random = np.random.default_rng(seed)

        self._value_counter = FrequentValueCounter(len(schema.categorical))
        quantile_sample_size = min(QUANTILE_SAMPLE_SIZE, 8 * self._parameters.max_leaves + 1024)
        self._row_sampler = ReservoirSampler(max(sample_size, quantile_sample_size), seed)
        self._leaf_sampler = LeafSampler(choose_sample_size(schema.width, bool(options.partition_by)), seed)
        self._n_rows = 0
        self._null_counts = np.zeros(schema.width)

        self._leaves = CF.create_zeros(0, schema.n_dimensions, self._value_counter.vocabulary.size)
        # Rows without a usable value are summed outside the tree, because a column may become usable later.
        self._unusable_cf = CF.create_zeros(1, schema.n_dimensions, self._value_counter.vocabulary.size)
        self._n_unusable_rows = 0
        self._tree: tuple[FeatureScaler, Router] | None = None
        self._routing_factors = np.ones(schema.width)  # For the weights of the dimensions and categorical columns.
        can_discount_noise = options.method_spec.is_likelihood_based and not schema.has_object_features
        can_discount_noise &= schema.width > MIN_NOISE_COLUMNS and not options.threshold
        self._next_saliency_row_count = 0 if can_discount_noise else np.inf
        self._is_full = False  # Whether `max_leaves` has forced a merge.
        # Rows within T / √2 of an entry's centre keep its diameter within the threshold T.
        self._min_radius_sq = self._parameters.threshold**2 / 2 or ROUNDING_DISTANCE_SQ
        self._absorption_radius_sq = self._min_radius_sq

        self._first_batch: RowBatch | None = None  # Held back while it may be the whole source.
        self._pending_batches: list[RowBatch] = []
        max_pending_rows = int(np.clip(MAX_PENDING_VALUES // (1 + schema.width), MIN_PENDING_ROWS, MAX_PENDING_ROWS))
        self._max_pending_rows = MIN_PENDING_ROWS if options.partition_by else max_pending_rows

    def route_ahead(self, rows: RowBatch) -> Routing | None:
        """Route a later batch through the current tree, if there is one. Another thread may be in `add` meanwhile."""
        if (tree := self._tree) is None:
            return None
        scaler, router = tree
        return Routing(router, *router.route_rows(rows, scaler.vocabulary.lookup_slots(rows.category_hashes)))

    def add(self, rows: RowBatch, routing: Routing | None = None) -> None:
        """Add the next batch, which the builder may modify.

        `routing` is its result of `route_ahead`. It saves time if the tree is still the same, and changes no result.
        The first batch must hold the whole source, or more rows than `choose_max_sorted_rows` returns.
        """
        self._null_counts += rows.count_missing()
        self._n_rows += len(rows)
        if rows.weights is not None and not rows.weights.all():
            rows, routing = rows.take(np.flatnonzero(rows.weights)), None
        if not len(rows):
            return
        slots = self._update_vocabulary(rows)
        if self._first_batch is None and self._is_empty() and self._n_rows <= choose_max_sorted_rows(self._options):
            self._first_batch = rows.drop_category_lookup()
            return
        self._parameters = self._large_source_parameters
        self._release_first_batch()
        self._row_sampler.add(rows)
        rows = rows.drop_category_lookup()
        self._pending_batches.append(rows if self._tree is None else self._absorb_close_rows(rows, slots, routing))
        if self._tree is None or sum(map(len, self._pending_batches)) >= self._max_pending_rows:
            self._insert_pending_rows(self._build_summary(self._leaves, self._row_sampler.get_sample()), is_final=False)

    def finish(self) -> tuple[ScanSummary, RowBatch | None]:
        """Return the summary of all rows, and a sample of them in random order, which is None if there are none."""
        if self._first_batch is not None:
            self._first_batch = self._sort_by_content(self._first_batch)
            self._leaf_sampler.size = MAX_ORDER_INDEPENDENT_ROWS  # All rows are in memory, so all are kept.
        self._release_first_batch()
        if self._is_empty():
            return self._build_summary(self._leaves, None), None
        sample = self._row_sampler.get_sample()
        summary = self._build_summary(self._leaves, sample)
        self._insert_pending_rows(summary, is_final=True)
        entries = CF.concatenate([self._leaves, self._unusable_cf]) if self._n_unusable_rows else self._leaves
        summary = replace(summary, leaves=entries)
        if self._n_unusable_rows and not self._should_keep_unusable_rows(summary):
            summary = replace(summary, leaves=self._leaves, n_unlabelled=self._n_unusable_rows)
        leaf_sample = self._leaf_sampler.get_sample()
        if leaf_sample and self._has_row_weights:
            summary = replace(summary, unweighted_leaves=count_sampled_rows(summary, leaf_sample, summary.leaves.size))
        return replace(summary, leaf_sample=leaf_sample), sample

    def _is_empty(self) -> bool:
        """Return whether the builder holds no rows apart from the first batch."""
        return not (self._pending_batches or self._leaves.size or self._n_unusable_rows)

    def _should_keep_unusable_rows(self, summary: ScanSummary) -> bool:
        """Return whether the rows outside the tree should form a leaf entry of `summary`."""
        scaled = fit_scalers(summary)[0].transform_cf(self._unusable_cf).cf
        has_usable_value = scaled.non_null_weight.any() or scaled.counts.any()
        # If the source has only keys, their counts are needed for the error message.
        has_only_keys = not self._leaves.size and self._unusable_cf.counts.any()
        return bool(has_usable_value or has_only_keys)

    def _update_vocabulary(self, rows: RowBatch) -> Int32Array:
        """Count the categories of `rows`, move the CFs to the updated vocabulary, and return the slots (c, n)."""
        old_vocabulary = self._value_counter.vocabulary
        slots = self._value_counter.add_batch(rows)
        if self._value_counter.vocabulary is not old_vocabulary:
            self._leaves, self._unusable_cf = (
                cf._replace(counts=old_vocabulary.map_counts(cf.counts, self._value_counter.vocabulary))
                for cf in (self._leaves, self._unusable_cf)
            )
        return slots

    def _lookup_slots(self, rows: RowBatch) -> Int32Array:
        return self._value_counter.vocabulary.lookup_slots(rows.category_hashes)

    def _release_first_batch(self) -> None:
        """Move the first batch, if it is held back, to the sampler and the buffer."""
        if self._first_batch is not None:
            self._row_sampler.add(self._first_batch)
            self._pending_batches.append(self._first_batch)
            self._first_batch = None

    def _sort_by_content(self, rows: RowBatch) -> RowBatch:
        """Sort `rows` by the used columns first, so that neither row order, column order nor keys affect the model."""
        slots = self._lookup_slots(rows)
        sums = CF.create_zeros(ACCUMULATOR_COUNT, len(rows.numbers), self._value_counter.vocabulary.size)
        sums.absorb_rows(
            rows.numbers, slots, rows.row_weights, np.arange(len(rows), dtype=np.int32) % ACCUMULATOR_COUNT
        )
        selection = select_columns(self._build_summary(sums.sum_all(), rows, with_quantiles=False))
        categorical_weights = [column.weight for column in self.schema.categorical]
        weights = np.append(self.schema.expand_to_dimensions("weight"), categorical_weights)
        is_used = selection.is_informative & (weights > 0)

        codes = np.maximum(slots - self._value_counter.vocabulary.offsets[:-1, None].astype(np.int32), -1)
        columns = [*rows.numbers, *codes]
        used_columns = sort_columns_by_shape([columns[j] for j in np.flatnonzero(is_used)])
        unused_columns = [columns[j] for j in np.flatnonzero(~is_used)]
        order = order_by_content([*used_columns, rows.row_weights, *unused_columns])
        # The numbers are permuted in place, and only the other fields are copied.
        reorder_rows(rows.numbers, order)
        return replace(replace(rows, numbers=rows.numbers[:0]).take(order), numbers=rows.numbers)

    def _build_summary(self, leaves: CF, sample: RowBatch | None, with_quantiles: bool = True) -> ScanSummary:
        """Return a summary with these `leaves`, and the quantiles and integer uniqueness of `sample`."""
        n_dimensions = self.schema.n_dimensions
        no_rows = RowBatch(np.empty((n_dimensions, 0)), np.empty((0, 0), np.uint64))
        numeric_uniqueness = compute_integer_uniqueness(sample or no_rows, self.schema)
        non_null_counts = self._n_rows - self._null_counts[n_dimensions:]
        categorical_uniqueness = divide_or_zero(self._value_counter.singleton_counts, non_null_counts)
        return ScanSummary(
            schema=self.schema,
            vocabulary=self._value_counter.vocabulary,
            leaves=leaves,
            quantiles=compute_sample_quantiles(sample if sample and with_quantiles else no_rows),
            null_counts=self._null_counts,
            uniqueness=np.append(numeric_uniqueness, categorical_uniqueness),
            n_rows=self._n_rows,
        )

    def _absorb_close_rows(self, rows: RowBatch, slots: Int32Array, routing: Routing | None) -> RowBatch:
        """Absorb the rows that the current tree represents well, and return the others."""
        assert self._tree is not None
        scaler, router = self._tree
        vocabulary = self._value_counter.vocabulary
        can_absorb, routing_slots = scaler.has_value(rows), slots
        if scaler.vocabulary is not vocabulary:
            # The tree cannot route a value that entered the vocabulary after it was built.
            routing_slots = scaler.vocabulary.lookup_slots(rows.category_hashes)
            was_rare = routing_slots == scaler.vocabulary.rare_slots[:, None]
            can_absorb &= ~(was_rare & (slots != vocabulary.rare_slots[:, None])).any(axis=0)
        if routing is None or routing.router is not router:
            routing = Routing(router, *router.route_rows(rows, routing_slots))
        _, entries, distance_sq = routing
        can_absorb &= distance_sq <= self._absorption_radius_sq

        batch_weights = np.bincount(router.leaf_node, np.bincount(entries, rows.weights, self._leaves.size))
        expected_shares = np.bincount(router.leaf_node, self._leaves.n) / self._leaves.n.sum()
        max_shares = OVERLOAD_FACTOR * expected_shares + OVERLOAD_SLACK_ROWS / len(rows)
        is_overloaded = batch_weights > batch_weights.sum() * max_shares
        if self._is_full and is_overloaded.any():
            can_absorb &= ~is_overloaded[router.leaf_node][entries]
        return self._absorb_rows(rows, slots, entries, np.flatnonzero(~can_absorb))

    def _absorb_rows(self, rows: RowBatch, slots: Int32Array, entries: Int32Array, excluded: Int64Array) -> RowBatch:
        """Add `rows` to their `entries` (n,), except those at the indices `excluded`, which are returned."""
        entries[excluded] = NO_ENTRY
        self._leaves.absorb_rows(rows.numbers, slots, rows.row_weights, entries)
        self._leaf_sampler.add_rows(rows, entries, skip_negative=True)
        return rows.take(excluded)

    def _insert_pending_rows(self, summary: ScanSummary, is_final: bool) -> None:
        """Insert seeds and absorb the other buffered rows, until few rows remain or, if `is_final`, none.

        `summary` has the current statistics of the columns.
        """
        if not self._pending_batches:
            return
        rows, self._pending_batches = RowBatch.concatenate(self._pending_batches), []
        sample = self._row_sampler.get_sample()
        entry_limit = compute_entry_limit(self._options, self._value_counter.vocabulary.size)
        self._parameters = replace(self._parameters, max_leaves=min(self._parameters.max_leaves, entry_limit))
        is_remainder = is_final and len(rows) < self._n_rows // 8
        if entry_limit >= SALIENCY_ROW_COUNT and not is_remainder:
            self._update_routing_factors(sample, len(rows))
        n_seeds = min(max((1 if is_remainder else 2) * self._parameters.max_leaves, MIN_SEED_COUNT), entry_limit)
        while len(rows):
            seed_indices = self._random.choice(len(rows), min(n_seeds, len(rows)), replace=False)
            scaler, routing_scaler = self._insert_seeds(rows.take(seed_indices), len(rows) / len(seed_indices), summary)
            if len(seed_indices) == len(rows) and is_final:
                return
            is_pending = np.ones(len(rows), bool)
            is_pending[seed_indices] = False
            slots = self._lookup_slots(rows)

            is_unusable = is_pending & ~scaler.has_value(rows)
            if is_unusable.any():
                self._unusable_cf.absorb_rows(rows.numbers, slots, rows.row_weights, is_unusable.astype(np.int32) - 1)
                unusable_rows = rows.take(np.flatnonzero(is_unusable))
                self._n_unusable_rows += len(unusable_rows)
                self._leaf_sampler.add_rows(unusable_rows, np.full(len(unusable_rows), NO_ENTRY))
                is_pending &= ~is_unusable
            if not self._leaves.size:
                rows = rows.take(np.flatnonzero(is_pending))
                continue

            router = Router(routing_scaler, self._leaves, self._parameters)
            self._tree = scaler, router
            self._absorption_radius_sq = self._estimate_radius_sq(router, sample)
            radius_sq = max(self._absorption_radius_sq, self._estimate_radius_sq(router, rows))
            entries, distance_sq = router.route_rows(rows, slots, full_search_distance_sq=radius_sq)
            entries[~is_pending] = NO_ENTRY
            rows = self._absorb_rows(rows, slots, entries, np.flatnonzero(is_pending & (distance_sq > radius_sq)))
            if not is_final and len(rows) < self._max_pending_rows // 8:
                self._pending_batches = [rows]
                return

    def _update_routing_factors(self, sample: RowBatch | None, n_pending_rows: int) -> None:
        """Lower the weights of columns of noise, so that a full tree spends its entries on the other columns."""
        is_over_limit = self._leaves.size + n_pending_rows > self._parameters.max_leaves
        if sample is None or not is_over_limit or self._n_rows < self._next_saliency_row_count:
            return
        self._next_saliency_row_count = SALIENCY_GROWTH_FACTOR * self._n_rows
        rows = sample.take(np.arange(min(len(sample), SALIENCY_ROW_COUNT)))
        n_slots = self._value_counter.vocabulary.size
        cfs = CF.from_rows(rows.numbers, self._lookup_slots(rows), np.ones(len(rows)), n_slots)
        summary = self._build_summary(cfs, rows)
        scaler = fit_scalers(summary)[0]
        columns = np.append(scaler.used_dimensions, self.schema.n_dimensions + scaler.used_categorical)
        self._routing_factors[:] = 1
        if len(columns) > MIN_NOISE_COLUMNS:
            scaled = replace(scaler.transform_cf(cfs), quantiles=scaler.transform_numbers(summary.quantiles))
            with ONE_BLAS_THREAD:
                is_noise = ~compute_saliency(ColumnStatistics(scaled)).is_relevant[: len(columns)]
            if MIN_NOISE_COLUMNS <= np.count_nonzero(is_noise) < len(columns):
                self._routing_factors[columns[is_noise]] = NOISE_WEIGHT_FACTOR

    def _insert_seeds(
        self, seeds: RowBatch, rows_per_seed: float, summary: ScanSummary
    ) -> tuple[FeatureScaler, FeatureScaler]:
        """Add an entry for each seed, refit the scalers, condense the entries, and return the scalers."""
        n_slots = self._value_counter.vocabulary.size
        seed_cfs = CF.from_rows(seeds.numbers, self._lookup_slots(seeds), seeds.row_weights, n_slots)
        entries = CF.concatenate([self._leaves, seed_cfs, self._unusable_cf])
        del seed_cfs  # For a wide source, the copies of the CFs in this function set the peak memory of a fit.
        # The pending rows will be absorbed near the seeds, so the seeds get their weight in advance.
        reweighted = entries.scale_weights(np.repeat([1, rows_per_seed, 1], [self._leaves.size, len(seeds), 1]))
        scaler, routing_scaler = fit_scalers(replace(summary, leaves=reweighted))
        routing_scaler = replace(
            routing_scaler,
            numeric_weight=routing_scaler.numeric_weight * self._routing_factors[: self.schema.n_dimensions],
            categorical_weight=routing_scaler.categorical_weight * self._routing_factors[self.schema.n_dimensions :],
        )

        is_usable = np.concatenate([np.ones(self._leaves.size, bool), scaler.has_value(seeds), [False]])
        self._unusable_cf = entries.sum_by_group(np.where(is_usable, -1, 0), 1)
        self._n_unusable_rows += int(np.count_nonzero(~is_usable)) - 1
        self._leaf_sampler.add_rows(seeds, self._leaves.size + np.arange(len(seeds)))

        mapping = np.full(entries.size, NO_ENTRY)
        if is_usable.any():
            # An explicit threshold bounds true diameters, which inflated weights would underestimate.
            scaled = [
                routing_scaler.transform_cf(entries if self._parameters.threshold else reweighted).take(is_usable)
            ]
            del reweighted
            # Without another reference to its argument, `condense_entries` frees it after the first merge.
            mapping[is_usable], was_over_limit = condense_entries(scaled.pop(), self._parameters)
            self._leaves = entries.sum_by_group(mapping, int(mapping.max()) + 1)
            self._is_full |= was_over_limit
        self._leaf_sampler.map_entries(mapping)
        return scaler, routing_scaler

    def _estimate_radius_sq(self, router: Router, rows: RowBatch) -> float:
        """Return the squared distance within which entries absorb rows. In a full tree it covers most of `rows`."""
        if not self._is_full:
            return self._min_radius_sq
        indices = np.arange(0, len(rows), 1 + len(rows) // PROBE_ROW_COUNT)
        probe = RowBatch(rows.numbers, rows.category_hashes).take(indices)
        _, distance_sq = router.route_rows(probe, self._lookup_slots(probe), full_search_distance_sq=-1.0)
        quantile = float(np.sort(distance_sq)[int(RADIUS_QUANTILE * len(probe))])
        return max(self._min_radius_sq, RADIUS_SQ_FACTOR * quantile)
