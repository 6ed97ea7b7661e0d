"""Read chunks of objects as rows of features, with a calibrated featurizer."""

from collections.abc import Callable, Collection
from datetime import UTC, datetime

import numpy as np

from mixclust_db.engine.batches import RowBatch
from mixclust_db.engine.model import Models
from mixclust_db.engine.objects.feature_extraction import FeatureExtractor
from mixclust_db.engine.objects.featurizer import ObjectFeaturizer
from mixclust_db.engine.objects.object_rows import ObjectRows
from mixclust_db.engine.objects.reference_date import FittedPopulation, compute_elapsed_seconds, summarize_population
from mixclust_db.engine.schema import FeatureSchema
from mixclust_db.engine.utils.arrays import compute_offsets
from mixclust_db.engine.utils.threads import run_in_parallel
from mixclust_db.errors import MixclustError
from mixclust_db.io.batch_reader import Chunks, allocate_from_pool
from mixclust_db.io.objects.chunks import ObjectRowReader, SourceSummary, count_values
from mixclust_db.io.objects.feature_cache import load_features
from mixclust_db.io.schema import SourceSchema
from mixclust_db.options import Options


def parse_epoch_seconds(timestamp: str) -> float:
    """Convert an ISO `timestamp`, such as the option `as_of`, to seconds since 1970. The default time zone is UTC."""
    parsed = datetime.fromisoformat(timestamp)
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()


class ObjectReader:
    """Converts chunks of objects to batches of features. It is thread-safe.

    Attributes:
        schema: The schema of the features.
        row_reader: The reader of the required source columns.
    """

    def __init__(
        self,
        featurizer: ObjectFeaturizer,
        source_schema: SourceSchema,
        options: Options,
        required_features: Collection[str] | None = None,
        include_object_rows: bool = False,
        population: FittedPopulation | None = None,
    ) -> None:
        """Check that the source has the required columns.

        Args:
            featurizer: The featurizer to apply.
            source_schema: The source's columns and types.
            options: The options of the call.
            required_features: The names of the features whose source columns must exist, or None for all.
            include_object_rows: Whether batches include the objects' standardised rows.
            population: If given, and `options.as_of` is not, the source may advance the reference date.

        Raises:
            MixclustError: If a required column is missing or is named in `object_id`.
        """
        names = {
            name
            for feature in featurizer.schema.numeric
            if required_features is None or feature.name in required_features
            for name in featurizer.list_input_names(feature)
        }
        if include_object_rows:
            names |= {column.name for column in featurizer.compared_schema.columns}
        id_names = set(source_schema.resolve_names(options.object_id, "object_id"))
        columns = tuple(column for column in featurizer.input_schema.columns if column.name in names)
        row_schema = FeatureSchema(columns)
        self.schema, self.row_reader = featurizer.schema, ObjectRowReader(row_schema, source_schema)
        if conflicts := id_names.intersection(source_schema.resolve_names(row_schema.input_names, "The model")):
            raise MixclustError(
                f"object_id names '{min(conflicts)}', which the model uses as a feature; "
                "name the column that identifies the objects."
            )
        self._featurizer, self._include_object_rows = featurizer, include_object_rows
        self._as_of, self._population, self._new_objects = options.as_of, population, bool(options.new_objects)
        self._extractor: FeatureExtractor | None = None

    def get_extractor(self, chunks: Chunks) -> FeatureExtractor:
        """Return the extractor, whose featurizer has the reference date of the source of `chunks`."""
        if self._extractor is None:
            featurizer = self._resolve_reference_date(chunks)
            if featurizer == self._featurizer:
                featurizer = self._featurizer  # Its cached properties are already computed.
            self._extractor = FeatureExtractor(featurizer, self.row_reader.schema)
        return self._extractor

    def _resolve_reference_date(self, chunks: Chunks) -> ObjectFeaturizer:
        """Return the featurizer with the date `as_of`, or else advanced to the end of the source."""
        featurizer = self._featurizer
        if self._as_of:
            date_names = (name for name, column in featurizer.by_name.items() if column.as_of is not None)
            return featurizer.replace_reference_dates(dict.fromkeys(date_names, parse_epoch_seconds(self._as_of)))
        if self._population:
            summary = SourceSummary.from_chunk(chunks[0])
            histogram = summary.get_histogram(self._population.column.column.name)
            elapsed = compute_elapsed_seconds(self._population, histogram, summary.row_count, self._new_objects)
            return featurizer.advance_dates(elapsed)
        return featurizer

    def read(self, chunks: Chunks, on_object_rows: Callable[[ObjectRows], object] | None = None) -> RowBatch:
        """Return one row of features for each object in `chunks`.

        `on_object_rows` is called with the source rows of each chunk, possibly in another thread.
        """
        extractor, offsets = self.get_extractor(chunks), compute_offsets([len(chunk) for chunk in chunks])
        no_categories = np.empty((0, offsets[-1]), np.uint64)
        if len(chunks) == 1 and not on_object_rows and not self._include_object_rows:
            cached = load_features(chunks[0], extractor.featurizer)
            if cached is not None:
                return RowBatch(cached, no_categories)
        features = allocate_from_pool(self.schema.n_dimensions, offsets[-1], np.float64)
        standardized: dict[int, ObjectRows] = {}

        def process_chunks(start: int, stop: int) -> None:
            for index in range(start, stop):  # One chunk at a time, so that its rows stay in the CPU cache.
                object_rows, _ = self.row_reader.read([chunks[index]])
                if on_object_rows:
                    on_object_rows(object_rows)
                extractor.extract_features(object_rows, features, offsets[index])
                if self._include_object_rows:
                    standardized[index] = extractor.featurizer.standardize_rows(object_rows, self.row_reader.schema)

        run_in_parallel(process_chunks, len(chunks), int(count_values(chunks[0]).sum()) if len(chunks) > 1 else 0)
        if not standardized:
            return RowBatch(features, no_categories)
        all_rows = standardized[0].concatenate_with([standardized[index] for index in range(1, len(chunks))])
        features[:, ~all_rows.has_value] = np.nan  # A row count alone must not give such an object a cluster.
        return RowBatch(features, no_categories, object_rows=all_rows)


def create_object_reader(
    models: Models, source_schema: SourceSchema, options: Options, required_features: Collection[str] | None
) -> ObjectReader:
    """Return a reader that prepares objects for scoring by `models`. See `ObjectReader` for the arguments."""
    return ObjectReader(
        models[0].require_featurizer(),
        source_schema,
        options,
        required_features,
        include_object_rows=models[0].options.method_spec.needs_object_rows,
        population=summarize_population(models),
    )
