version: 2

models:
  - name: stg_customers
    description: One row for each customer.
    columns:
      - name: customer_id
        data_tests: [unique, not_null]

  - name: segments
    description: The fitted model. It changes only on a refit or an update.
    data_tests:
      - mixclust.min_cluster_share:
          arguments: {share: 0.05}
      - mixclust.no_drift:
          arguments: {source: ref('stg_customers')}
          config: {severity: warn}

  - name: customer_segments
    description: The segment of each customer.
    data_tests:
      - mixclust.max_outlier_share:
          arguments: {share: 0.05}
    columns:
      - name: cluster
        data_tests: [not_null]

  - name: segment_overview
    description: The name, size and description of each segment.

  - name: segment_profile
    description: Each segment by each column, in the units of the data.
