"""Clustering inside the database.

In SQL, start with `connect` and `FROM mixclust.help()`. On a data frame, start with `fit` or `cluster`.
"""

# Importing the engine takes most of a second, which `mixclust --help` must not wait for.
from mixclust_db.errors import MixclustError
from mixclust_db.udfs.extension import register_extension as _register_extension
lazy from mixclust_db.api import Model, cluster, fit
lazy from mixclust_db.connection import connect, register

__all__ = ["MixclustError", "Model", "cluster", "connect", "fit", "register"]

_register_extension()
