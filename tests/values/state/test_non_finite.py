import math

import ml_dtypes
import numpy as np
import pytest

from runstore.storage import planes
from runstore.values.state import chunking, non_finite, tensors, tree

DTYPES = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.complex64, np.complex128]


@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_and_positive_infinity_count_and_no_other_number(dtype):
    def counts(value):
        array = np.array([0, value], dtype)
        form = tensors.form_of(array, "numpy")
        return non_finite.found_in(tensors.bytes_of(array, form), form)

    most = float(ml_dtypes.finfo(dtype).max)
    assert all(map(counts, [math.nan, -math.nan, math.inf]))
    assert not any(map(counts, [most, -most, -0.0, -math.inf]))


def test_a_save_scans_every_block_of_a_large_array_and_judges_them_together(blob_writer):
    size = planes._BLOCK // 2  # numbers, which fill two blocks
    arrays = {name: np.zeros(size, np.float32) for name in ("fine", "first", "last", "half", "all")}
    arrays["first"][0] = arrays["last"][-1] = math.nan
    arrays["half"][size // 2 :] = arrays["all"][:] = math.inf
    trees = {name: tree.encode(name, array) for name, array in arrays.items()}
    stored = chunking.TreeWriter(scans=True).save(blob_writer(), trees)
    assert stored.non_finite == {"first": 1, "last": 1, "half": 1}
