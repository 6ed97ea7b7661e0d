"""Build Arrow tables and arrays from the engine's arrays."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from mixclust_db.engine.utils.arrays import BoolArray, compute_offsets


def build_table(schema: pa.Schema, /, **columns: Any) -> pa.Table:
    """Return a table of `columns`, which are sequences, arrays or scalars to repeat. An omitted column is NULL."""
    n_rows = next((len(values) for values in columns.values() if not _is_scalar(values)), 1)
    arrays = [_build_column(columns.get(field.name), field.type, n_rows) for field in schema]
    return pa.Table.from_arrays(arrays, schema=schema)


def build_table_from_records(schema: pa.Schema, records: Sequence[Mapping[str, Any]]) -> pa.Table:
    """Return what `Table.from_pylist` does, without its Python loop over the records for each column."""
    return pa.Table.from_struct_array(pa.array(records, pa.struct(schema)))


def _is_scalar(values: object) -> bool:
    return values is None or isinstance(values, str) or np.isscalar(values)  # `isscalar` is false for a StrEnum.


def _build_column(values: Any, arrow_type: pa.DataType, n_rows: int) -> pa.Array | pa.ChunkedArray:
    if values is None:
        return pa.nulls(n_rows, arrow_type)
    if _is_scalar(values):
        return pa.repeat(pa.scalar(values, arrow_type), n_rows)
    return values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, arrow_type)


def concatenate_columns(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Concatenate the NumPy arrays or the lists of each name in `parts`, so that one Arrow array is built for each."""
    columns: dict[str, Any] = {}
    for name, first in parts[0].items():
        pieces = [part[name] for part in parts]
        columns[name] = np.concatenate(pieces) if isinstance(first, np.ndarray) else list(chain.from_iterable(pieces))
    return columns


def build_list_array(values: Any, sizes: Any = None, missing: BoolArray | None = None) -> pa.ListArray:
    """Return one list for each row of the matrix `values`, or lists of the given `sizes` from flat `values`.

    The lists marked in `missing` are NULL.
    """
    sizes = np.full(len(values), values.shape[1]) if sizes is None else sizes
    flat_values = values if isinstance(values, pa.Array) else pa.array(values.ravel())
    mask = None if missing is None else pa.array(missing)
    return pa.ListArray.from_arrays(compute_offsets(sizes).astype(np.int32), flat_values, mask=mask)


def get_struct_fields(rows: pa.StructArray) -> list[pa.Array]:
    """Return the fields of `rows`, none of which is NULL. Arrow's `flatten` can abort the process on a union field."""
    return [rows.field(index) for index in range(rows.type.num_fields)]


def has_fixed_width(arrow_type: pa.DataType) -> bool:
    """Return whether each value of `arrow_type`, or its index in a dictionary, takes `byte_width` bytes."""
    checks = (pa.types.is_primitive, pa.types.is_decimal, pa.types.is_dictionary)
    return any(check(arrow_type) for check in checks) and arrow_type not in (pa.bool_(), pa.null())
