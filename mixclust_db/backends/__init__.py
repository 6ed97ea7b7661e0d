"""Run the calls on DuckDB, on ADBC databases and on Spark."""
