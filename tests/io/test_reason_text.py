"""The kernels of `reasons` write the same text as Python's formatting."""

import numpy as np

from mixclust_db.engine.explain.reasons import RankedReasons
from mixclust_db.io.reason_text import CATEGORY, PREFORMATTED, Strings, list_reasons, write_strings


def test_strings_match_python_formatting():
    random, n = np.random.default_rng(0), 500
    numbers = random.normal(size=(2, n)) * 10.0 ** random.integers(-8, 8, (2, n))
    numbers[:, :4] = [-0.0, -0.004, 100.0, 1e20]
    decimals, names, categories = (2, 6), ["x", "größe", "city"], ["", "Zürich", "東京"]
    slots = random.integers(3, size=(1, n)).astype(np.int32)
    strengths = np.tile([0.7, 0.25, 0.05], (n, 1))
    ranked = RankedReasons(np.zeros(n, np.int32), np.arange(n) == 5, np.tile([2, 0, 1], (n, 1)), strengths)
    reasons = list_reasons(ranked, numbers, slots, np.array([[decimals[0], 0], [decimals[1], 1], [CATEGORY, 0]]))
    assert reasons.row_indices[reasons.kinds == PREFORMATTED].tolist() == [3, 3]
    tables = tuple(map(Strings.from_texts, (["By "], names, categories, ["large"] * 2, [" (a)", " (b)", " (c)"])))
    written_names, values, sentences = write_strings(reasons, np.zeros(n, np.int64), tables)

    def format_number(dimension, row):
        text = f"{numbers[dimension, row]:z.{decimals[dimension]}f}".rstrip("0").rstrip(".")
        return "large" if row == 3 else text

    expected = [(categories[slots[0, row]], format_number(0, row), format_number(1, row)) for row in range(n)]
    assert written_names.to_pylist() == ["city", "x", "größe"] * n
    assert values.to_pylist() == [value for row in expected for value in row]
    assert sentences.to_pylist() == [
        f"By city {city} (a), x {x} (b)" if row == 5 else f"By city {city}, x {x}"
        for row, (city, x, _) in enumerate(expected)
    ]
