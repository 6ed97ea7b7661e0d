"""The SQL templates, shipped as package data. `$name` marks a place that the planner fills."""
