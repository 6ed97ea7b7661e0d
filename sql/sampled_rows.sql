-- Each row of a source with a given probability, decided by a hash of its position and the seed.
-- A hash of the values would select all equal rows or none, and USING SAMPLE takes only a constant fraction.
SELECT * EXCLUDE (_mixclust_position)
FROM (SELECT *, row_number() OVER () AS _mixclust_position FROM $source)
WHERE hash(xor(_mixclust_position, (hash($seed::BIGINT) >> 1)::BIGINT)) >> 1 < (SELECT ($fraction * pow(2, 63))::UBIGINT)
$order
