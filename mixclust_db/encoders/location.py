"""A latitude and a longitude as one position, whose distances follow the globe, across the date line too."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
lazy from sqlglot import exp

from mixclust_db.encoders.arrow_decoding import decode_numbers
from mixclust_db.encoders.base import ArrowInput, ColumnEncoder, SourceColumn, SqlBuilder, SqlInput
from mixclust_db.encoders.column_names import split_name
from mixclust_db.encoders.sample import ValueSample
from mixclust_db.engine.schema import Column
from mixclust_db.engine.utils.arrays import BoolArray, Float64Array
from mixclust_db.errors import MixclustError, format_names
from mixclust_db.options import EncoderSpec

MAX_LATITUDE, MAX_LONGITUDE = 90.0, 360.0  # Longitudes run from -180 to 180, or from 0 to 360.
MIN_VALID_SHARE = 0.95  # Of the rows with both values, for inference. Empirical: it allows for entry errors.
# The extent of the data is the distance from its centre that holds this share of the rows. Empirical.
EXTENT_QUANTILE = 0.9
MAX_PROJECTED_EXTENT = 45.0  # In degrees. The projection stretches distances there by 11%.
MIN_RADIUS = 2.0**-5  # In degrees, about 3.5 km, so that the stored centre identifies no address.
KILOMETRES_PER_RADIAN = 6371.0
_MIN_SINE = 1e-12  # Of the distance from the centre. Closer to it or to its antipode, a bearing is rounding noise.
_AXIS_BY_WORD = {
    **dict.fromkeys(("lat", "latitude"), "latitude"),
    **dict.fromkeys(("lon", "lng", "long", "longitude"), "longitude"),
}
_KEYWORDS = ("latitude", "longitude")


@dataclass(frozen=True)
class LocationEncoder(ColumnEncoder):
    """Kilometres east and north of a fitted centre or, for positions all over the globe, a unit vector in 3-D.

    The projection is azimuthal equidistant. A distance d from the centre becomes radius * asinh(d / radius), so that
    a few remote rows do not set the scale of a city. A position out of range, or at exactly (0, 0), is missing.
    """

    name = "location"
    input_units = ("integer", "number")
    spec_examples = _KEYWORDS

    # In degrees, and rounded so that samples of one population give the same encoder. A radius of 0 selects 3-D.
    centre_latitude: float = 0.0
    centre_longitude: float = 0.0
    radius: float = 0.0

    @classmethod
    def declare_column(cls, source: SourceColumn, spec: EncoderSpec) -> Column:
        """Return a plain number, which `infer_columns` pairs with the other coordinate."""
        if spec.argument is not None:
            raise ValueError("no argument")
        return Column(source.name, source.sql_type, "numeric", source.unit)

    @classmethod
    def infer_columns(cls, columns: Sequence[Column], sample: ValueSample) -> Sequence[Column]:
        result = list(columns)
        for latitude, longitude in _find_pairs(columns, sample):
            is_declared = any(map(sample.get_declaration, (latitude, longitude)))
            degrees = [sample.get_numbers(axis.name) for axis in (latitude, longitude)]
            if not (is_declared or _are_coordinates(*degrees)):
                continue
            encoder, name = cls._fit_projection(*degrees), _choose_name(latitude, longitude, result)
            location = replace(
                latitude,
                name=name,
                unit="vector",
                width=2 if encoder.radius else 3,
                weight=(latitude.weight + longitude.weight) / 2,
                reason=f"it is the position of '{latitude.name}' and '{longitude.name}'",
                encoder=encoder,
                inputs=(latitude.name, longitude.name),
            )
            for axis in (latitude, longitude):
                index = result.index(axis)
                result[index] = replace(axis, role="ignored", reason=f"it is part of '{name}'", is_forced=False)
            result.insert(index + 1, location)
        return result

    @classmethod
    def _fit_projection(cls, latitudes: Float64Array, longitudes: Float64Array) -> Self:
        """Return the encoder that is centred on the median of the positions, in degrees."""
        points = cls()._rotate_to_centre(latitudes, longitudes)
        points = points[:, ~np.isnan(points[0])]
        if not points.size:
            return cls()
        latitude, longitude = cls()._convert_to_degrees(np.median(points, axis=1)).tolist()
        east, north, up = cls(latitude, longitude)._rotate_to_centre(latitudes, longitudes)
        extent = math.degrees(np.nanquantile(np.arctan2(np.hypot(east, north), up), EXTENT_QUANTILE))
        if extent > MAX_PROJECTED_EXTENT:
            return cls()
        # The compression starts at 4 to 8 extents, where it distorts the bulk of the rows by about 1%.
        radius = 2.0 ** math.ceil(math.log2(max(4 * extent, MIN_RADIUS)))
        step = radius / 8
        return cls(round(latitude / step) * step, round(longitude / step) * step, radius)

    @property
    def _centre_sine_and_cosine(self) -> tuple[float, float]:
        return math.sin(math.radians(self.centre_latitude)), math.cos(math.radians(self.centre_latitude))

    def _rotate_to_centre(self, latitudes: Float64Array, longitudes: Float64Array) -> Float64Array:
        """Return (3, n) the unit vectors of the positions, along the centre's east, north and up."""
        phi = np.radians(np.where(_is_valid(latitudes, longitudes), latitudes, np.nan))
        delta = np.radians(longitudes - self.centre_longitude)
        (sine, cosine), polar, equatorial = self._centre_sine_and_cosine, np.sin(phi), np.cos(phi) * np.cos(delta)
        return np.array(
            [np.cos(phi) * np.sin(delta), cosine * polar - sine * equatorial, sine * polar + cosine * equatorial]
        )

    def _convert_to_degrees(self, points: Float64Array) -> Float64Array:
        """Return (2, ...) the latitudes and longitudes of `points` (3, ...) of any length along east, north and up."""
        (sine, cosine), (east, north, up) = self._centre_sine_and_cosine, points
        polar, equatorial = cosine * north + sine * up, cosine * up - sine * north
        longitude = self.centre_longitude + np.degrees(np.arctan2(east, equatorial))
        return np.array([np.degrees(np.arctan2(polar, np.hypot(east, equatorial))), (longitude + 180) % 360 - 180])

    def encode(self, column: Column, inputs: Sequence[ArrowInput]) -> Float64Array:
        return self._project_positions(*(decode_numbers(values) for _, values in inputs))

    def convert_means(self, means: Float64Array, source: object) -> Float64Array:
        if not (isinstance(source, LocationEncoder) and source.radius and self.radius):
            return means
        return np.nan_to_num(self._project_positions(*source._unproject_features(means)))

    def _unproject_features(self, features: Float64Array) -> Float64Array:
        """Return (2, ...) the latitudes and longitudes of `features` (width, ...)."""
        if not self.radius:
            return self._convert_to_degrees(features)
        radius, lengths = math.radians(self.radius), np.hypot(*features)
        distances = radius * np.sinh(lengths / KILOMETRES_PER_RADIAN / radius)
        horizontal = features * np.sin(distances) / np.maximum(lengths, _MIN_SINE)
        return self._convert_to_degrees(np.array([*horizontal, np.cos(distances)]))

    def _project_positions(self, latitudes: Float64Array, longitudes: Float64Array) -> Float64Array:
        """Return (width, n) the features of the positions."""
        points = self._rotate_to_centre(latitudes, longitudes)
        if not self.radius:
            return points
        radius, sines = math.radians(self.radius), np.hypot(points[0], points[1])
        distances = KILOMETRES_PER_RADIAN * radius * np.arcsinh(np.arctan2(sines, points[2]) / radius)
        projected: Float64Array = points[:2] * (distances / np.maximum(sines, _MIN_SINE))
        return projected

    def to_sql(self, column: Column, inputs: Sequence[SqlInput], sql: SqlBuilder) -> list[exp.Expr]:
        def build_shared(template: str, *operands: exp.Expr | float) -> exp.Expr:
            return sql.share_expression(sql.build_expression(template, *operands))

        degrees = [sql.read_value(value) for value in inputs]
        is_valid = "ABS({0}) <= {2} AND ABS({1}) <= {3} AND ({0} <> 0 OR {1} <> 0)"
        constants = (MAX_LATITUDE, MAX_LONGITUDE, math.radians(1), self.centre_longitude)
        phi = build_shared(f"CASE WHEN {is_valid} THEN {{0}} * {{4}} END", *degrees, *constants)
        delta = build_shared(f"CASE WHEN {is_valid} THEN ({{1}} - {{5}}) * {{4}} END", *degrees, *constants)
        templates = (
            "COS({0}) * SIN({1})",
            "{3} * SIN({0}) - {2} * (COS({0}) * COS({1}))",
            "{2} * SIN({0}) + {3} * (COS({0}) * COS({1}))",
        )
        east, north, up = (build_shared(template, phi, delta, *self._centre_sine_and_cosine) for template in templates)
        if not self.radius:
            return [east, north, up]
        sine = sql.build_expression("SQRT({0} * {0} + {1} * {1})", east, north)
        radius = math.radians(self.radius)
        ratio = sql.build_expression("ATAN2({0}, {1}) / {2}", sine, up, radius)
        template = "{0} * LN({1} + SQRT({1} * {1} + 1)) / GREATEST({2}, {3})"
        factor = build_shared(template, KILOMETRES_PER_RADIAN * radius, ratio, sine, _MIN_SINE)
        return [sql.build_expression("{0} * {1}", component, factor) for component in (east, north)]

    def format_value(self, features: Float64Array) -> str:
        """Return a position as in "near 48.86°N 2.35°E", with the decimals that the data's extent needs."""
        if not self.radius and math.hypot(*features) < 0.5:  # The mean of a whole hemisphere has this length.
            return "spread over the globe"
        return f"near {self._format_position(*self._unproject_features(features).tolist())}"

    def describe_dimension(self, index: int) -> str:
        if not self.radius:
            return f"closeness to {('0°N 90°E', 'the North Pole', '0°N 0°E')[index]}"
        centre = self._format_position(self.centre_latitude, self.centre_longitude)
        return f"km {('east', 'north')[index]} of {centre}"

    def _format_position(self, latitude: float, longitude: float) -> str:
        decimals = 3 if 0 < self.radius <= 1 else 2 if 0 < self.radius <= 16 else 1
        return (
            f"{abs(latitude):.{decimals}f}°{'S' if latitude < 0 else 'N'} "
            f"{abs(longitude):.{decimals}f}°{'W' if longitude < 0 else 'E'}"
        )

    def describe_mean(self, name: str, mean: Float64Array, overall_mean: Float64Array) -> str:
        return f"{name} {self.format_value(mean)}"


def _is_valid(latitudes: Float64Array, longitudes: Float64Array) -> BoolArray:
    """Return which positions are in range. Geocoders write (0, 0) for an unknown one."""
    is_in_range = (np.abs(latitudes) <= MAX_LATITUDE) & (np.abs(longitudes) <= MAX_LONGITUDE)
    is_valid: BoolArray = is_in_range & ((latitudes != 0) | (longitudes != 0))
    return is_valid


def _are_coordinates(latitudes: Float64Array, longitudes: Float64Array) -> bool:
    """Return whether nearly all pairs of values, other than missing ones and (0, 0), are in the range of degrees."""
    is_present = np.abs(latitudes) + np.abs(longitudes) > 0
    return bool(_is_valid(latitudes, longitudes).sum() > MIN_VALID_SHARE * is_present.sum())


def _get_name_stem(column: Column) -> tuple[str, ...]:
    """Return the words of the column's name other than the coordinate's, which both columns of a pair have."""
    return tuple(word for word in split_name(column.name) if word not in _AXIS_BY_WORD)


def _find_pairs(columns: Sequence[Column], sample: ValueSample) -> list[tuple[Column, Column]]:
    """Return each (latitude, longitude) that the options or the names imply.

    Raises:
        MixclustError: If a declared coordinate has no column for the other axis.
    """
    totals = set(map(str.lower, sample.options.totals))
    by_stem: dict[tuple[str, ...], dict[str, Column]] = {}
    unpaired: dict[str, list[Column]] = {axis: [] for axis in _KEYWORDS}
    for column in columns:
        if column.role != "numeric" or not column.is_number or column.encoder or column.name.lower() in totals:
            continue
        if spec := sample.get_declaration(column):
            axes = [spec.keyword] if spec.keyword in _KEYWORDS else []
        else:
            axes = [_AXIS_BY_WORD[word] for word in split_name(column.name) if word in _AXIS_BY_WORD]
        if len(axes) == 1 and (spec or column.is_scaled):
            by_stem.setdefault(_get_name_stem(column), {}).setdefault(axes[0], column)
            unpaired[axes[0]] += [column] if spec else []
    pairs = [(axes["latitude"], axes["longitude"]) for axes in by_stem.values() if len(axes) == 2]
    # The remaining declared coordinates pair up in column order.
    paired = {column for pair in pairs for column in pair}
    latitudes, longitudes = ([column for column in unpaired[axis] if column not in paired] for axis in _KEYWORDS)
    if len(latitudes) != len(longitudes):
        raise MixclustError(
            f"encoders declares {len(latitudes)} latitude and {len(longitudes)} longitude columns "
            f"({format_names([column.name for column in latitudes + longitudes])}); "
            "declare a longitude for each latitude."
        )
    return [*pairs, *zip(latitudes, longitudes, strict=True)]


def _choose_name(latitude: Column, longitude: Column, columns: Sequence[Column]) -> str:
    """Return a name such as "pickup_location" that none of `columns` has."""
    stem = _get_name_stem(latitude) if _get_name_stem(latitude) == _get_name_stem(longitude) else ()
    name = "_".join(dict.fromkeys((*stem, "location")))
    is_taken = any(column.name.lower() == name for column in columns)
    return f"location({latitude.name}, {longitude.name})" if is_taken else name
