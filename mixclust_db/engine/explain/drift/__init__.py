"""Detect how a source has changed since the fit.

- `monitor`: the entry point, `DriftMonitor`, and the comparison of cluster shares and categories.
- `numeric`: the comparison of one numeric dimension, whose two sides are in `distributions`.
- `aging`: the change in the features of objects that elapsed time alone explains.
- `psi`: the population stability index and its significance.

sqlgen/drift.sql makes the same comparisons in plain SQL, and tests/sqlgen/test_drift.py checks that both agree.
"""
