import numpy as np
import pyarrow as pa

from mixclust_db.io import permutation


def test_permuted_rows_equal_arrows_take(monkeypatch):
    monkeypatch.setattr(permutation, "MIN_KERNEL_ROWS", 0)
    random = np.random.default_rng(0)
    integers = pa.array(random.integers(100, size=500), pa.int32())
    columns = [
        *(pa.array([(f"é{row}" * 20)[: random.integers(size + 1)] for row in range(500)]) for size in (0, 3, 16, 40)),
        *(integers.cast(arrow_type) for arrow_type in (pa.float32(), pa.float64(), pa.date32(), pa.int8(), pa.bool_())),
        pa.array([None, 1.5] * 250),
    ]
    sliced, order = [column.slice(7, 400) for column in columns], random.permutation(400).astype(np.int32)
    assert permutation.permute_rows(sliced, order) == [column.take(order) for column in sliced]
