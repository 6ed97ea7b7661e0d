"""Read features without the clipping that protects the sums of squares of a fit, for calls that report values."""

import numpy as np
import pyarrow as pa

from mixclust_db.encoders.arrow_decoding import MAX_MAGNITUDE
from mixclust_db.encoders.base import ArrowInput
from mixclust_db.encoders.registry import get_encoder
from mixclust_db.encoders.sample import decode_unclipped_numbers
from mixclust_db.encoders.structs import append_struct_fields
from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.schema import FeatureSchema
from mixclust_db.io.batch_reader import BatchReader, Chunks
from mixclust_db.io.schema import SourceSchema


class UnclippedReader:
    """Reads as `BatchReader` does, and restores the numbers beyond MAX_MAGNITUDE."""

    def __init__(self, feature_schema: FeatureSchema, source_schema: SourceSchema, row_weight: str | None) -> None:
        self.schema, self._source_schema = feature_schema, source_schema
        self._reader = BatchReader(feature_schema, source_schema, row_weight=row_weight)

    def read(self, chunks: Chunks) -> RowBatch:
        """Return the features and the row weights of `chunks`."""
        rows = self._reader.read(chunks)
        is_clipped = (rows.numbers == MAX_MAGNITUDE) | (rows.numbers == -MAX_MAGNITUDE)
        for index in np.unique(self.schema.column_index[is_clipped.any(axis=1)]).tolist():
            column = self.schema.numeric[index]
            (source,), dimensions = self._source_schema.find_inputs(column), self.schema.get_slice(column)
            values = pa.concat_arrays([append_struct_fields(chunk).field(source.name) for chunk in chunks])
            if column.is_vector or column.unit_size != 1:
                numbers = get_encoder(column).encode(column, [ArrowInput(source, values)])
            else:
                numbers = decode_unclipped_numbers(values)
            np.copyto(rows.numbers[dimensions], numbers, where=is_clipped[dimensions])
        return rows
