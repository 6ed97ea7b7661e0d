"""The clustering engine. It knows arrays, and nothing of DuckDB, Arrow or SQL."""
