"""Explain a fitted model.

- `descriptions`: one line of text per cluster, for `clusters`.
- `profiles`: the statistics of each column in each cluster, for `profile`.
- `reasons`: the columns that determine each row's cluster or outlier flag, for `reasons`.
- `drift`, `rules`, `stability`: the statistics of the calls of those names.
- `validity_indices`: the silhouette and the Davies-Bouldin index, for `info` and `choose_k`.

They share `attributes` (the columns and object features that users see), `cluster_statistics` (comparisons between
clusters) and `formatting`.
"""
