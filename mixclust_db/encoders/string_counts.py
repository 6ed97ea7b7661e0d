"""The distinct strings of a column, which are counted once and examined by all encoders of strings."""

from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from mixclust_db.engine.cftree.builder import MAX_ORDER_INDEPENDENT_ROWS
from mixclust_db.engine.utils.arrays import Int64Array

# Empirical bounds on the time of counting. A source too large to be independent of row order is read in probes.
PROBE_COUNT, PROBE_SIZE = 16, 512
MAX_LISTED_STRINGS = 64  # Up to here, a Python loop over the distinct strings is faster than calls to Arrow.


@dataclass(frozen=True)
class StringCounts:
    """Distinct strings, and the number of rows with each."""

    values: pa.StringArray
    counts: Int64Array

    @staticmethod
    def from_strings(strings: pa.ChunkedArray) -> StringCounts:
        """Count evenly spaced slices of a large array, or all `strings` if they are few or mostly missing."""
        if len(strings) > MAX_ORDER_INDEPENDENT_ROWS:
            starts = range(0, len(strings), len(strings) // PROBE_COUNT + 1)
            slices = [chunk for start in starts for chunk in strings.slice(start, PROBE_SIZE).chunks]
            probe = StringCounts._count_all(pa.concat_arrays(slices))
            if probe.counts[pc.binary_length(probe.values).to_numpy() > 0].sum() >= PROBE_SIZE:
                return probe
        return StringCounts._count_all(strings)

    @staticmethod
    def _count_all(strings: pa.Array | pa.ChunkedArray) -> StringCounts:
        values, counts = (
            (strings if strings.type == pa.string() else strings.cast(pa.string())).value_counts().flatten()
        )
        if values.null_count:
            values, counts = values.drop_null(), counts.filter(values.is_valid())
        return StringCounts(values, counts.to_numpy())

    @cached_property
    def listed_values(self) -> list[str] | None:
        """`values` as a list, or None if there are more than MAX_LISTED_STRINGS."""
        return self.values.to_pylist() if len(self.values) <= MAX_LISTED_STRINGS else None

    @cached_property
    def _data(self) -> bytes:
        return bytes(self.values.buffers()[2] or b"")

    def may_contain(self, character: str) -> bool:
        """Return whether `character` is in the buffer of `values`, which is much faster than searching each one."""
        return character.encode() in self._data
