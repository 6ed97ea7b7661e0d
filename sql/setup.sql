-- The internal macros that all calls use. Like the public ones, they are in an in-memory catalog.
ATTACH IF NOT EXISTS ':memory:' AS mixclust (READ_WRITE);

-- The result of a UDF, or its error. A UDF returns an error as a value, because an exception would show a traceback.
-- The list makes DuckDB evaluate `outcome` once.
CREATE OR REPLACE MACRO mixclust.main._unwrap_result(outcome) AS
list_transform([outcome], lambda o: CASE WHEN o['error'] IS NULL THEN o['result'] ELSE error(o['error']) END)[1];

-- The fields of `Catalog` in backends/duckdb/model_lookup.py.
CREATE OR REPLACE MACRO mixclust.main._get_catalog() AS {
    'database_id': $database,
    'search_path': current_setting('search_path'),
    'may_read_files': current_setting('enable_external_access'),
    'thread_count': current_setting('threads')
};

-- The fields of `QueryId` in udfs/state.py.
CREATE OR REPLACE MACRO mixclust.main._get_query_id() AS
{'database_id': $database, 'connection_id': current_connection_id(), 'query_number': current_query_id()};

-- The name of an enabled setting under which DuckDB would pass Arrow types that the UDFs cannot read, or NULL.
CREATE OR REPLACE MACRO mixclust.main._find_unsupported_setting() AS CASE
    WHEN current_setting('arrow_large_buffer_size') THEN 'arrow_large_buffer_size'
    WHEN current_setting('arrow_lossless_conversion') THEN 'arrow_lossless_conversion'
    WHEN current_setting('arrow_output_version') < '1.4' THEN NULL
    WHEN current_setting('produce_arrow_string_view') THEN 'produce_arrow_string_view'
    WHEN current_setting('arrow_output_list_view') THEN 'arrow_output_list_view'
END;

-- The text of a call's query; see `build_call_query` in backends/duckdb/macros.py.
CREATE OR REPLACE MACRO mixclust.main._plan(call_name, arguments, enclosing_call) AS
mixclust.main._unwrap_result(mixclust_plan(
    call_name, arguments, enclosing_call::VARCHAR, mixclust.main._get_catalog(), mixclust.main._find_unsupported_setting()
));

-- The settings and the clock of the object grouper. It spills no rows to disk where DuckDB would encrypt them.
-- An unlimited `memory_limit` is shown in PiB, a unit that `parse_formatted_bytes` does not accept.
CREATE OR REPLACE MACRO mixclust.main._get_grouping_settings() AS {
    'memory_limit': parse_formatted_bytes(replace(current_setting('memory_limit'), 'PiB', 'TiB')),
    'temp_directory': if(current_setting('temp_file_encryption'), NULL, current_setting('temp_directory')),
    'now': greatest(epoch_us(now()), epoch_us(now()::TIMESTAMP)) / 1e6,
    'today': epoch(current_date)
};

-- Whether two strings are equal under the collation of `value`. DuckDB folds it to a constant.
CREATE OR REPLACE MACRO mixclust.main._is_collation_equal(value, a, b) AS
CASE WHEN typeof(value) = 'VARCHAR' THEN cast_to_type(a, value) = cast_to_type(b, value) ELSE false END;

-- An object id as an integer, or as text. Where different texts can be equal ids, `plain` is their normalized form.
CREATE OR REPLACE MACRO mixclust.main._build_object_key(value BIGINT) AS value, (value) AS {
    'text': value::VARCHAR,
    'plain': CASE
        WHEN mixclust.main._is_collation_equal(value, 'a', 'Á') THEN lower(strip_accents(value::VARCHAR))
        WHEN mixclust.main._is_collation_equal(value, 'a', 'A') THEN lower(value::VARCHAR)
        WHEN mixclust.main._is_collation_equal(value, 'a', 'á') THEN strip_accents(value::VARCHAR)
        WHEN typeof(value) IN ('FLOAT', 'DOUBLE') AND value::VARCHAR = '-0.0' THEN '0.0'
    END
};
