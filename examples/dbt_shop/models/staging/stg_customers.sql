select
    customer_id,
    age,
    n_orders,
    spend,
    last_order,
    lower(channel) as channel,
    loaded_on
from {{ ref('raw_customers') }}
