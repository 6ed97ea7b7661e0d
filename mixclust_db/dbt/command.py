"""`mixclust dbt`: runs dbt in this process, and fits each `mixclust_model` when dbt reaches it.

The materialization decides what is due, and logs a request. dbt calls `_handle_event` in the thread of that model and
waits for it. So selection, ordering, hooks and results are those of one ordinary dbt invocation.
"""

import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from mixclust_db.errors import MixclustError
from mixclust_db.options import FIT_OPTIONS
lazy from mixclust_db.dbt.connections import open_connection
lazy from mixclust_db.dbt.fit import FitRequest, run_request

# dbt/macros/plugin.sql reads both. The variable tells it that the command is running, and lists the options of `fit`.
OPTIONS_VARIABLE = "MIXCLUST_FIT_OPTIONS"
REQUEST_PREFIX = "mixclust request: "
EXIT_NODE_FAILURE, EXIT_DBT_FAILURE = 1, 2  # dbt's own exit statuses.


def run_dbt(arguments: Sequence[str]) -> int:
    """Run dbt with the command-line `arguments`, and return its exit status."""
    result = invoke_dbt(arguments)
    if result.exception is None:
        return 0 if result.success else EXIT_NODE_FAILURE
    from dbt.cli.exceptions import DbtUsageException

    if isinstance(result.exception, DbtUsageException):  # dbt has logged every other error.
        print(f"mixclust: dbt reports: {result.exception}", file=sys.stderr)
    return EXIT_DBT_FAILURE


def invoke_dbt(arguments: Sequence[str], callbacks: Sequence[Callable[[Any], None]] = ()) -> Any:
    """Run dbt with the command-line `arguments` and further event `callbacks`, and return its `dbtRunnerResult`."""
    try:
        from dbt.cli.main import dbtRunner
    except ImportError:
        raise MixclustError(
            "mixclust dbt needs dbt-core 1.12 and your adapter in its Python environment, as from: "
            "uv pip install 'dbt-core>=1.12,<2' dbt-postgres"
        ) from None
    os.environ[OPTIONS_VARIABLE] = ", ".join(FIT_OPTIONS)
    try:
        return dbtRunner(callbacks=[*callbacks, _handle_event]).invoke(list(arguments))
    finally:
        del os.environ[OPTIONS_VARIABLE]


def _handle_event(event: Any) -> None:
    """Run the request in `event`, if it has one. An error fails the model that logged it."""
    if event.info.name != "JinjaLogDebug" or not event.data.msg.startswith(REQUEST_PREFIX):
        return
    from dbt.adapters.factory import get_adapter_by_type
    from dbt_common.exceptions import DbtRuntimeError

    request = FitRequest(**json.loads(event.data.msg.removeprefix(REQUEST_PREFIX)))
    adapter: Any = get_adapter_by_type(request.adapter)  # type: ignore[no-untyped-call]
    try:
        with open_connection(request.adapter, vars(adapter.config.credentials)) as connection:
            run_request(connection, request)
    except MixclustError as error:
        raise DbtRuntimeError(f"mixclust: {error}") from None
