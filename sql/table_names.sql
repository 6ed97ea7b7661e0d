-- Every name by which this connection reaches a table or a view, as a list of its parts.
SELECT parts
FROM (
    SELECT unnest([
        [catalog_, schema_, name_],
        if(schema_ = if(catalog_ = current_database(), current_schema(), 'main'), [catalog_, name_], NULL),
        if(catalog_ IN (current_database(), 'temp'), [schema_, name_], NULL),
        if(in_search_path(catalog_, schema_), [name_], NULL)
    ]) AS parts
    FROM (
        SELECT database_name, schema_name, table_name FROM duckdb_tables()
        UNION ALL SELECT database_name, schema_name, view_name FROM duckdb_views()
    ) AS entries(catalog_, schema_, name_)
)
WHERE parts IS NOT NULL
