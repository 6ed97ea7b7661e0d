-- The comparisons of engine/explain/drift, in SQL that every dialect accepts. drift_tables.py describes the constants.
WITH features AS ($features),
$constant_tables,
quantiles AS (
    SELECT variable_id, x, active_cdf, COALESCE(LEAD(x) OVER (PARTITION BY variable_id ORDER BY x), 2 * $end_edge) AS next_x,
        $resolution * 2 * quantile_count AS x_share,
        $resolution * 2 * SUM(quantile_count) OVER (PARTITION BY variable_id ORDER BY x ROWS UNBOUNDED PRECEDING) AS cdf
    FROM quantile_counts
),

-- 1. Take a systematic sample of each partition, and compute the distribution of each variable in it.
sampled AS (
    SELECT * FROM (
        SELECT *, ROW_NUMBER() OVER (PARTITION BY _mixclust_model ORDER BY $row_order) AS row_id,
            COUNT(*) OVER (PARTITION BY _mixclust_model) AS row_count
        FROM features
    ) AS numbered
    WHERE (row_id * $golden_ratio - FLOOR(row_id * $golden_ratio)) * row_count < $sample_size
),
cells AS (
    SELECT variable_id, model_index, slot, row_id, _mixclust_weight AS weight, $slot_value AS x
    FROM sampled JOIN variables ON model_index = _mixclust_model
    WHERE _mixclust_weight > 0
),
counts AS (
    SELECT variable_id, x, SUM(weight) AS weight_sum, SUM(weight * weight) AS weight_sq_sum
    FROM cells GROUP BY variable_id, x
),
cdfs AS (
    SELECT variable_id, x, weight_sum / SUM(weight_sum) OVER (PARTITION BY variable_id) AS x_share,
        SUM(weight_sum) OVER (PARTITION BY variable_id ORDER BY x ROWS UNBOUNDED PRECEDING)
            / SUM(weight_sum) OVER (PARTITION BY variable_id) AS cdf
    FROM counts WHERE x IS NOT NULL
),
totals AS (
    SELECT variable_id, MAX(x) AS source_max, POWER(SUM(weight_sum), 2) / SUM(weight_sq_sum) AS row_size,
        SUM(value_weight * x) / SUM(value_weight) AS source_mean,
        COALESCE(SUM(value_weight), 0) / SUM(weight_sum) AS present_share,
        COALESCE(POWER(SUM(value_weight), 2) / SUM(CASE WHEN x IS NOT NULL THEN weight_sq_sum END), 0) AS value_size,
        COALESCE(SUM(CASE WHEN x BETWEEN mode_low AND mode_high THEN weight_sum END) / SUM(value_weight), 0) AS mode_share
    FROM (SELECT *, CASE WHEN x IS NOT NULL THEN weight_sum END AS value_weight FROM counts) AS weighted
    LEFT JOIN dimensions USING (variable_id)
    GROUP BY variable_id
),

-- 2. Estimate the effect of elapsed time on objects, as `estimate_aging` does.
periods AS (
    SELECT model_index, oldest_id, newest_id, is_single_date, mean_age, elapsed.source_max AS elapsed_days,
        ages.source_mean AS source_age,
        (1 - is_single_date) * LEAST(GREATEST(MAX(difference), 0), elapsed.source_max) AS added_days
    FROM (
        SELECT model_index, elapsed_id, oldest_id, newest_id, is_single_date, mean_age, MIN(x - fit_age) AS difference
        FROM histories JOIN cdfs ON variable_id = oldest_id AND cdf >= history_share - 1e-12
        GROUP BY model_index, elapsed_id, oldest_id, newest_id, is_single_date, mean_age, history_share
    ) AS differences
    JOIN totals AS elapsed ON elapsed.variable_id = elapsed_id AND elapsed.source_max > 0
    JOIN totals AS ages ON ages.variable_id = oldest_id
    GROUP BY model_index, oldest_id, newest_id, is_single_date, mean_age, elapsed.source_max, ages.source_mean
),
shifts AS (
    SELECT oldest_id AS variable_id, 'oldest' AS age_kind, elapsed_days AS shift_days, 0 AS new_share FROM periods
    UNION ALL
    SELECT newest_id, CASE WHEN is_single_date = 1 THEN 'oldest' ELSE 'newest' END,
        added_days + is_single_date * elapsed_days, COALESCE(MAX(cdf), 0)
    FROM periods LEFT JOIN cdfs ON variable_id = oldest_id AND x < added_days
    WHERE is_single_date = 1 OR added_days > 0
    GROUP BY newest_id, is_single_date, added_days, elapsed_days
),
compared AS (
    SELECT *, COALESCE(shift_days, 0) AS aged_days,
        COALESCE(age_kind, CASE WHEN history_growth > 1 THEN statistic ELSE '' END) AS aging,
        CASE WHEN history_growth > 1 AND statistic <> '' THEN history_growth ELSE 1 END AS growth
    FROM dimensions JOIN variables USING (variable_id) JOIN totals USING (variable_id)
    LEFT JOIN shifts USING (variable_id)
    LEFT JOIN (
        SELECT model_index, MAX(LEAST(source_age, mean_age + added_days) / mean_age) AS history_growth
        FROM periods WHERE added_days > 0 AND mean_age > 0 GROUP BY model_index
    ) AS growths USING (model_index)
),

-- 3. Find the source's CDF at each edge, and the bounds of `Aging.compute_cdf_bounds`.
probes AS (
    SELECT *,
        CASE aging WHEN 'count' THEN FLOOR(probe) / growth WHEN 'total' THEN probe / growth
            WHEN 'oldest' THEN edge + (is_shifted - 1) * aged_days WHEN 'newest' THEN edge + (is_shifted - 1) * aged_days
            ELSE fit_mean + (probe - fit_mean) * SQRT(growth) END AS aged_probe
    FROM (
        SELECT *, edge + is_shifted * aged_days AS probe
        FROM edges JOIN compared USING (variable_id) CROSS JOIN (SELECT 0 AS is_shifted UNION ALL SELECT 1) AS copies
        WHERE CASE WHEN kind = 'deciles' THEN is_shifted = 0 OR (aged_days > 0 AND ABS(edge) < $end_edge)
            WHEN is_shifted = 1 OR value_size * (1 - mode_share) < 1 - 1e-9 THEN FALSE
            ELSE aging = '' OR (kind = 'subset' AND (has_mode = 0 OR (mode_low = -mode_high AND aged_days = 0))) END
    ) AS shifted
),
probed_cdfs AS (
    SELECT variable_id, x AS probe, probed_cdf FROM (
        SELECT *, MAX(cdf) OVER (PARTITION BY variable_id ORDER BY x, is_probe ROWS UNBOUNDED PRECEDING) AS probed_cdf
        FROM (
            SELECT variable_id, x, 0 AS is_probe, cdf FROM cdfs
            UNION ALL SELECT DISTINCT variable_id, probe, 1, 0 FROM probes
        ) AS merged
    ) AS accumulated
    WHERE is_probe = 1
),
candidate_cdfs AS (
    SELECT probes.*,
        CASE WHEN probe = $end_edge THEN 1 WHEN kind = 'deciles' THEN probed_cdf
            ELSE (probed_cdf - CASE WHEN probe >= mode_high THEN mode_share ELSE 0 END) / (1 - mode_share)
        END AS source_cdf,
        (COALESCE(unchanged.cdf, 0) - CASE WHEN probe >= mode_high THEN excluded_share ELSE 0 END)
            / (1 - excluded_share) AS unchanged_cdf,
        (COALESCE(aged.cdf, 0) - CASE WHEN aged_probe >= mode_high THEN excluded_share ELSE 0 END)
            / (1 - excluded_share) AS aged_cdf,
        CASE WHEN aging = 'newest' THEN (1 - new_share)
            * (COALESCE(unchanged.active_cdf, 0) + COALESCE(aged.cdf - aged.active_cdf, 0)) END AS steady_cdf
    FROM probes
    JOIN (SELECT variable_id AS probed_id, probe AS probed_x, probed_cdf FROM probed_cdfs) AS probed
        ON probed_id = probes.variable_id AND probed_x = probe
    LEFT JOIN quantiles AS unchanged
        ON unchanged.variable_id = probes.variable_id AND unchanged.x <= probe AND probe < unchanged.next_x
    LEFT JOIN quantiles AS aged
        ON aged.variable_id = probes.variable_id AND aged.x <= aged_probe AND aged_probe < aged.next_x
),
knots0 AS (
    SELECT variable_id, kind, probe, aging, source_cdf, fit_size,
        prefix || CASE WHEN aged_days = 0 OR probe = -$end_edge THEN label ELSE 'one range of ages' END AS bin_label,
        CASE WHEN kind = 'deciles' THEN row_size ELSE value_size * (1 - mode_share) END AS source_size,
        CASE WHEN kind = 'deciles' THEN present_share ELSE 1 END AS source_scale,
        -- The limits on both arguments of POWER prevent an underflow, which is an error in PostgreSQL.
        CASE WHEN kind <> 'deciles' THEN 1 WHEN growth = 1 THEN non_null_share ELSE GREATEST(non_null_share,
            LEAST(present_share, 1 - POWER(GREATEST(1 - non_null_share, 1e-3), LEAST(growth, 40)))) END AS fit_scale,
        GREATEST(CASE aging WHEN '' THEN min_cdf
            WHEN 'newest' THEN LEAST(GREATEST(steady_cdf, aged_cdf), unchanged_cdf)
            WHEN 'deviation' THEN LEAST(unchanged_cdf, aged_cdf, POWER(GREATEST(unchanged_cdf, 1e-3), LEAST(growth, 40)))
            ELSE LEAST(unchanged_cdf, aged_cdf) END - tolerance, 0) AS lower_cdf,
        LEAST(CASE aging WHEN '' THEN max_cdf ELSE GREATEST(unchanged_cdf, aged_cdf) END + tolerance, 1) AS upper_cdf,
        source_cdf + 1e-12 * ROW_NUMBER() OVER (PARTITION BY variable_id, kind ORDER BY probe) AS abscissa,
        CASE WHEN ABS(probe) = $end_edge THEN source_cdf END AS knot0
    FROM candidate_cdfs
),

-- 4. Find the nearest CDF within the bounds. The rare values are compared at the edge where they differ most.
$taut_string,
nearest_cdfs AS (
    SELECT *, COALESCE(LAG(source_cdf) OVER (PARTITION BY variable_id, kind ORDER BY probe), 0) AS previous_source_cdf,
        COALESCE(LAG(nearest_cdf) OVER (PARTITION BY variable_id, kind ORDER BY probe), 0) AS previous_nearest_cdf
    FROM (
        SELECT *,
            COALESCE(knot0, LEAST(GREATEST(CASE WHEN kind = 'rare' THEN source_cdf ELSE $line END, lower_cdf), upper_cdf))
                AS nearest_cdf,
            ROW_NUMBER() OVER (
                PARTITION BY variable_id, kind ORDER BY GREATEST(lower_cdf - source_cdf, source_cdf - upper_cdf) DESC, probe
            ) AS violation_rank
        FROM $lines
    ) AS clipped
    WHERE kind <> 'rare' OR knot0 IS NOT NULL OR violation_rank = 1
),
$aging_removal

-- 5. Compute the PSI of each histogram.
category_shares AS (
    SELECT *,
        fit_share + unseen_factor * SUM(LEAST(max_unseen_share, GREATEST(source_share - fit_share, 0)))
            OVER (PARTITION BY histogram_id) AS expected_share
    FROM category_bins JOIN (
        SELECT bin_id, POWER(SUM(weight_sum), 2) / SUM(weight_sq_sum) AS source_size,
            SUM(CASE WHEN code < 0 THEN x WHEN x = code THEN 1 ELSE 0 END * weight_sum) / SUM(weight_sum) AS source_share
        FROM category_bins JOIN $category_counts USING (variable_id)
        GROUP BY bin_id
    ) AS shares USING (bin_id)
),
bins AS (
    SELECT variable_id, kind, bin_label, aging, fit_size, source_size,
        CASE WHEN probe = -$end_edge THEN 1 - fit_scale
            ELSE GREATEST(nearest_cdf - previous_nearest_cdf, 0) * fit_scale END AS expected_share,
        CASE WHEN probe = -$end_edge THEN 1 - source_scale
            ELSE GREATEST(source_cdf - previous_source_cdf, 0) * source_scale END AS source_share
    FROM nearest_cdfs
    UNION ALL
    SELECT histogram_id, 'categories', label, '', fit_size, source_size, expected_share, source_share FROM category_shares
),
histograms AS (
    SELECT *, degrees * (1 / fit_size + 1 / source_size) AS noise_psi, $two_ninths / degrees AS noise_variance
    FROM (
        SELECT *, SUM(term) OVER (PARTITION BY variable_id, kind) AS psi,
            GREATEST(COUNT(CASE WHEN expected_share + source_share > 1e-14 THEN 1 END)
                OVER (PARTITION BY variable_id, kind) - 1, 1) AS degrees,
            CASE WHEN kind IN ('deciles', 'categories') THEN $z_score ELSE $subset_z_score END AS z_score
        FROM (
            SELECT *, (source_share - expected_share) * LN((source_share + smoothing) / (expected_share + smoothing)) AS term
            FROM (SELECT *, GREATEST(0.5 / LEAST(fit_size, source_size), $min_smoothing) AS smoothing FROM bins) AS smoothed
        ) AS terms
    ) AS summed
),

-- 6. Compare far values, the most frequent new value and a flag's third value with upper bounds on their share in the fit.
far_values AS (
    SELECT *, MAX(tail_share) OVER (PARTITION BY variable_id, direction) AS far_share FROM (
        SELECT *, CASE WHEN direction > 0 THEN 1 - cdf + x_share ELSE cdf END AS tail_share,
            CASE WHEN aging IN ('count', 'total') AND direction * x > 0 THEN x / growth
                WHEN direction > 0 THEN x - aged_days ELSE x END AS adjusted_x
        FROM (
            SELECT *, CASE WHEN x > high_fence THEN 1 ELSE -1 END AS direction
            FROM cdfs JOIN compared USING (variable_id) WHERE x NOT BETWEEN low_fence AND high_fence
        ) AS outside
    ) AS adjusted
    WHERE direction * adjusted_x > CASE WHEN direction > 0 THEN high_fence ELSE -low_fence END
),
new_values AS (
    SELECT cdfs.variable_id, cdfs.x, cdfs.x_share,
        ROW_NUMBER() OVER (PARTITION BY cdfs.variable_id ORDER BY cdfs.x_share DESC, cdfs.x) AS share_rank
    FROM cdfs LEFT JOIN quantiles
        ON quantiles.variable_id = cdfs.variable_id AND ABS(quantiles.x - cdfs.x) <= 1e-6 * ABS(cdfs.x)
    WHERE cdfs.x_share >= $min_excess_share AND quantiles.x IS NULL
),
excess_sets AS (
    SELECT variable_id, prefix || CASE WHEN is_new = 1 THEN 'one new value' ELSE far_label END AS bin_label,
        set_share AS source_share, value_size AS source_size,
        CASE WHEN is_leaf_bound = 1 THEN COALESCE(leaf_bound, 1)
            WHEN is_new = 1 AND x > low_quantile AND x < high_quantile THEN 2 * $resolution
            ELSE $resolution END AS expected_share,
        CASE WHEN is_leaf_bound = 1 THEN value_count ELSE quantile_sample_size END AS fit_size,
        CASE WHEN is_new = 1 THEN $new_value_log_ratio ELSE $tail_log_ratio END AS min_log_ratio
    FROM (
        SELECT variable_id, 0 AS is_new, adjusted_x AS x, tail_share AS set_share FROM far_values WHERE $is_tail_threshold
        UNION ALL SELECT variable_id, 1, x, x_share FROM new_values WHERE share_rank = 1
    ) AS candidates
    JOIN compared USING (variable_id)
    LEFT JOIN (SELECT variable_id AS bounded_id, direction, range_start, range_end, leaf_bound FROM tail_bounds) AS bounds
        ON bounded_id = variable_id AND direction * x >= range_start AND direction * x < range_end
    CROSS JOIN (SELECT 0 AS is_leaf_bound UNION ALL SELECT 1) AS copies
    WHERE is_new = 0 OR (checks_new_values = 1 AND aging = '' AND set_share * value_size > 1.5)
    UNION ALL
    SELECT histogram_id, label, source_share, source_size, expected_share, fit_size, $new_value_log_ratio
    FROM category_shares WHERE is_third_value = 1
),
excesses AS (
    SELECT *, (source_share - expected_share) * $empty_bin_log_ratio AS psi,
        (expected_share * fit_size + source_share * source_size) / (fit_size + source_size) AS pooled_share
    FROM excess_sets WHERE source_share >= $min_excess_ratio * expected_share
),

-- 7. Report the most severe comparison of each column. For the cluster shares it is the one with the lower PSI.
comparisons AS (
    SELECT ABS(variable_id) AS compared_id, kind, bin_label, aging, expected_share, source_share, psi, term,
        CASE WHEN psi < GREATEST($moving_psi, noise_psi * POWER(1 - noise_variance + z_score * SQRT(noise_variance), 3))
            THEN 1 WHEN psi - noise_psi < $drifted_psi THEN 2 ELSE 3 END AS severity
    FROM histograms
    UNION ALL
    SELECT variable_id, 'excess', bin_label, '', expected_share, source_share, psi, psi,
        CASE WHEN psi < $drifted_psi THEN 2 ELSE 3 END
    FROM excesses WHERE psi >= $moving_psi AND $log_likelihood_ratio >= min_log_ratio
),
ranked AS (
    SELECT *, ROW_NUMBER() OVER (
        PARTITION BY model_index, column_name
        ORDER BY CASE WHEN slot = 0 THEN COALESCE(psi, 0) ELSE 0 END, COALESCE(severity, 0) DESC, psi DESC, term DESC, bin_label
    ) AS comparison_rank
    FROM variables LEFT JOIN comparisons
        ON compared_id = variable_id AND (severity > 1 OR kind IN ('deciles', 'categories'))
    WHERE column_name <> ''
),
row_counts AS (SELECT _mixclust_model, MAX(row_count) AS partition_rows FROM sampled GROUP BY _mixclust_model)
SELECT column_name, psi, CASE severity $statuses END AS status,
    CASE WHEN psi IS NULL THEN 'the source has no rows to compare'
        ELSE bin_label || CASE WHEN aging = '' THEN ': was ' ELSE ': expected ' END
            || CAST(CAST(ROUND(100 * expected_share) AS INTEGER) AS $text) || '%, now '
            || CAST(CAST(ROUND(100 * source_share) AS INTEGER) AS $text) || '%' END AS detail,
    CAST(COALESCE(partition_rows, 0) AS BIGINT) AS n_rows, partition_name AS $partition
FROM ranked LEFT JOIN row_counts ON _mixclust_model = model_index
WHERE comparison_rank = 1
UNION ALL
SELECT $cluster_shares, NULL, 'drifted', 'the model has no such group', CAST(partition_rows AS BIGINT), NULL
FROM row_counts WHERE _mixclust_model < 0
