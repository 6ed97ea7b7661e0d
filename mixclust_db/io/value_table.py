"""The features of the values that Python has encoded so far, so that a kernel can encode further chunks alone.

Most columns whose encoder needs Python, such as flags, ordinal scales and codes, have few distinct values.
"""

from typing import Any, Self

import numpy as np
import pyarrow as pa

from mixclust_db.encoders.arrow_decoding import (
    BYTES,
    STRING,
    FieldFormat,
    decode_chunks,
    pack_field_formats,
)
from mixclust_db.engine.preprocessing.vocabulary import UNKNOWN, CategoryIndex, find_slots
from mixclust_db.engine.utils.arrays import Float64Array, HashArray, Int64Array
from mixclust_db.engine.utils.jit import inline_kernel
from mixclust_db.io.arrow_utils import has_fixed_width
from mixclust_db.io.batch_reader import BatchReader

_NULL_KEY = np.uint64(1)  # In place of the hash 0, which a `CategoryIndex` cannot hold.


class ValueTable:
    """Maps the hash of a value in each of t fields, its key, to the value's features.

    Attributes:
        fields, factors: The arguments of `decode_buffers` for all columns. The keys follow the category hashes.
        n_hashes: The number of category hashes and keys of each row.
        arrays: The last argument of `look_up_features`. `add_chunk` replaces it.
    """

    def __init__(self, reader: BatchReader, chunk: pa.StructArray) -> None:
        self._reader, plan = reader, reader.get_decode_plan(chunk)
        n_categorical = len(reader.schema.categorical)
        self.n_hashes = n_categorical + len(plan.python_columns)
        key_formats = [
            (index, n_categorical + number, _get_key_format(chunk.type[index].type))
            for number, ((index,), _, _) in enumerate(plan.python_columns)
        ]
        self._key_formats = pack_field_formats(key_formats)
        own_formats = [entry for entry in plan.entries if entry[0] < chunk.type.num_fields]
        self.fields, self.factors = pack_field_formats([*own_formats, *key_formats])
        # (t, 3) whether the features are category hashes, and their first and stop index.
        targets = [(is_categorical, rows.start, rows.stop) for _, is_categorical, rows in plan.python_columns]
        self._targets = np.array(targets, np.int64).reshape(-1, 3)
        self._keys, self._features = np.empty(0, np.uint64), np.empty(0, np.uint64)
        self._key_fields, self._feature_offsets = np.empty(0, np.int64), np.empty(0, np.int64)
        self.add_chunk(chunk)

    @classmethod
    def from_reader(cls, reader: BatchReader, chunk: pa.StructArray) -> Self | None:
        """Return a table of the values in `chunk`, or None if a feature depends on more than one scalar value."""
        if reader.reads_struct_fields:
            return None
        field_indices = [column.field_indices for column in reader.get_decode_plan(chunk).python_columns]
        is_scalar = all(len(indices) == 1 and _is_scalar(chunk.type[indices[0]].type) for indices in field_indices)
        return cls(reader, chunk) if is_scalar else None

    def __len__(self) -> int:
        return len(self._keys)

    def add_chunk(self, chunk: pa.StructArray) -> None:
        """Add the values of `chunk`."""
        if len(self._targets):
            rows, hashes = self._reader.read([chunk]), np.empty((self.n_hashes, len(chunk)), np.uint64)
            decode_chunks([chunk], *self._key_formats, np.empty((0, len(chunk))), hashes)
            for field, (is_categorical, start, stop) in enumerate(self._targets.tolist()):
                features = rows.category_hashes if is_categorical else rows.numbers.view(np.uint64)
                self._add_values(field, hashes[field - len(self._targets)] | _NULL_KEY, features[start:stop])
        index = CategoryIndex(self._keys, self._key_fields, self._feature_offsets)
        self.arrays = (self._targets, index.hashes, index.slots, self._features)

    def _add_values(self, field: int, keys: HashArray, features: HashArray) -> None:
        """Add those `keys` (n,) of `field` that are new, with the bits of their `features` (width, n)."""
        keys, rows = np.unique(keys, return_index=True)
        is_new = ~np.isin(keys, self._keys[self._key_fields == field], assume_unique=True)
        offsets = len(self._features) + len(features) * np.arange(np.count_nonzero(is_new))
        self._keys = np.append(self._keys, keys[is_new])
        self._key_fields = np.append(self._key_fields, np.full(len(offsets), field))
        self._feature_offsets = np.append(self._feature_offsets, offsets)
        self._features = np.append(self._features, features[:, rows[is_new]].T)


def _is_scalar(arrow_type: pa.DataType) -> bool:
    return arrow_type == pa.string() or has_fixed_width(arrow_type)


def _get_key_format(arrow_type: pa.DataType) -> FieldFormat:
    """Return how a scalar is hashed. For a dictionary that is its index, so all chunks must share the dictionary."""
    return FieldFormat(STRING) if arrow_type == pa.string() else FieldFormat(BYTES, multiplier=arrow_type.byte_width)


@inline_kernel
def look_up_features(numbers: Float64Array, hashes: HashArray, table: tuple[Int64Array, Any, Any, HashArray]) -> bool:
    """Fill `numbers` (d, n) and `hashes` (c + t, n) from the keys in the last t rows of `hashes`.

    Returns False if the `ValueTable.arrays` in `table` lack a value.
    """
    targets, table_hashes, table_offsets, features = table
    offsets = np.empty(hashes.shape[1], np.int32)
    for field in range(len(targets)):
        keys = hashes[len(hashes) - len(targets) + field]
        for row in range(len(keys)):
            keys[row] |= _NULL_KEY
        find_slots(keys, field, UNKNOWN, table_hashes, table_offsets, offsets)
        for row in range(len(keys)):
            if offsets[row] < 0:
                return False
        for target in range(targets[field, 1], targets[field, 2]):
            output = hashes[target] if targets[field, 0] else numbers[target].view(np.uint64)
            for row in range(len(keys)):
                output[row] = features[np.uint32(offsets[row] + target - targets[field, 1])]
    return True
