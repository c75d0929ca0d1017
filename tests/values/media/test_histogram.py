import numpy as np
import pytest

from runstore import Histogram


def test_bins_that_are_counted_already_are_kept_as_they_are(run, maybe_compact):
    run.log({"h": Histogram.from_bins(*np.histogram([1, 2, 2, 7], [0, 1.5, 10]))})
    rows = maybe_compact().sql("select edges, counts, non_finite from histograms").rows()
    assert rows == [([0, 1.5, 10], [1, 3], 0)]


@pytest.mark.parametrize(
    ("counts", "edges", "cause"),
    [
        ([], [0], "one edge more"),
        ([1, 2], [0, 1], "one edge more"),
        ([1], [1, 0], "do not decrease"),
        ([1], [0, np.inf], "finite"),
        ([0.5], [0, 1], "whole numbers"),
        ([-1], [0, 1], "whole numbers"),
        ([np.nan], [0, 1], "whole numbers"),
    ],
)
def test_invalid_bins_are_refused(counts, edges, cause):
    with pytest.raises(ValueError, match=cause):
        Histogram.from_bins(counts, edges)
