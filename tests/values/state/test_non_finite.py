import math

import ml_dtypes
import numpy as np
import pytest

from runstore.values.state import non_finite, tensors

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
