import pytest

from runstore.storage import workers


@pytest.mark.parametrize("alone", [True, False])
def test_stop_iteration_from_the_work_is_a_failure_like_any_other(alone):
    def work(item):
        if item == 3:
            next(iter(()))

    with pytest.raises(StopIteration):
        workers.each(work, range(10), alone=alone)
