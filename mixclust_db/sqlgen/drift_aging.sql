-- A part of drift.sql. It undoes elapsed time, as `NumericComparator.remove_aging` does, and scores the objects again.
-- The first branch gives the rank in the source from which on each quantile of the fit applies.
aged_ranks AS (
    SELECT variable_id, NULL AS model_index, NULL AS slot, NULL AS row_id, x AS quantile,
        previous_source_cdf + (cdf - x_share - previous_nearest_cdf) / (nearest_cdf - previous_nearest_cdf)
            * (source_cdf - previous_source_cdf) AS source_rank
    FROM nearest_cdfs JOIN quantiles USING (variable_id)
    WHERE kind = 'deciles' AND aging <> '' AND previous_nearest_cdf <= cdf - x_share AND cdf - x_share < nearest_cdf
    UNION ALL
    -- The sine orders equal values pseudo-randomly, and independently for each variable.
    SELECT variable_id, model_index, slot, row_id, NULL,
        (SUM(weight) OVER (
            PARTITION BY variable_id ORDER BY x, SIN($golden_ratio * row_id * (row_id + variable_id)) ROWS UNBOUNDED PRECEDING
        ) - weight / 2) / SUM(weight) OVER (PARTITION BY variable_id)
    FROM cells WHERE x IS NOT NULL AND variable_id IN (SELECT variable_id FROM compared WHERE aging <> '')
),
unaged_values AS (
    SELECT model_index, row_id AS unaged_row_id, $pivot_items
    FROM (
        SELECT *, MAX(quantile) OVER (PARTITION BY variable_id ORDER BY source_rank ROWS UNBOUNDED PRECEDING) AS x
        FROM aged_ranks
    ) AS mapped
    WHERE row_id IS NOT NULL
    GROUP BY model_index, row_id
),
unaged_objects AS (
    SELECT * FROM sampled LEFT JOIN unaged_values ON model_index = _mixclust_model AND unaged_row_id = row_id
    WHERE _mixclust_model IN (SELECT model_index FROM periods)
),
unaged_labels AS ($unaged_labels),
category_counts AS (
    SELECT * FROM counts
    UNION ALL
    SELECT -variable_id, unaged_label, COUNT(*), COUNT(*)
    FROM unaged_labels JOIN variables ON model_index = unaged_model AND slot = 0
    GROUP BY variable_id, unaged_label
),
