import numpy as np
import pytest


@pytest.fixture(autouse=True)
def _the_manual_is_right(checking):
    """No example may be warned of."""


@pytest.fixture
def model():
    return {"w": np.zeros(2)}


@pytest.fixture
def trained(init):
    """Makes a run whose weights are the step. Step 2 is its best, and step 3 its last."""

    def train(id, accs=(0.5, 0.8, 0.6), **arguments):
        with init(id=id, maximize="val/acc", **arguments) as run:
            run.register(model=(model := {"w": np.zeros(2)}), optimizer={"lr": 0.1})
            for step, acc in enumerate(accs, start=1):
                model["w"][:] = step
                run.log({"train/loss": 4 - step, "val": {"acc": acc, "loss": 1 - acc}}, step)
                run.checkpoint(step)

    return train
