import copy
import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import runstore

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|set_vital)")

# When the collector frees a loader, torch waits this long for each worker before it ends that.
data._utils.MP_STATUS_CHECK_INTERVAL = 0.2


class Noisy(data.Dataset):
    """Augments with each of the global generators."""

    def __init__(self, noise=1):
        self.loads, self.noise = 0, noise

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.loads += 1
        return index + self.noise * (torch.rand(()).item() + random.random() + np.random.rand())


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(10), 10))


def own():
    return torch.Generator().manual_seed(5)


class Prefetcher:
    """A wrapper that shows nothing of its loader, and loads one batch ahead."""

    def __init__(self, loader):
        self.parts = {"loader": loader}

    def __iter__(self):
        return (
            batch for batch, _ in itertools.pairwise(itertools.chain(self.parts["loader"], [0]))
        )


LOADERS = {
    "shuffled": lambda: data.DataLoader(Noisy(), 3, shuffle=True),
    "own generator": lambda: data.DataLoader(Noisy(), 3, shuffle=True, generator=own()),
    "workers": lambda: data.DataLoader(Noisy(), 3, shuffle=True, num_workers=2),
    "persistent": lambda: data.DataLoader(
        Noisy(), 3, shuffle=True, num_workers=1, persistent_workers=True, generator=own()
    ),
    "weighted": lambda: data.DataLoader(
        Noisy(), 3, sampler=data.WeightedRandomSampler([1] * 9, 10)
    ),
    "distributed": lambda: data.DataLoader(
        Noisy(), 2, sampler=data.DistributedSampler(Noisy(), 2, 1)
    ),
    "stream": lambda: data.DataLoader(Stream(), 3),
    "stateful": lambda: StatefulDataLoader(Noisy(), 3, shuffle=True),
    "stateful workers": lambda: StatefulDataLoader(Noisy(0), 3, shuffle=True, num_workers=1),
    "wrapped": lambda: Prefetcher(LOADERS["own generator"]()),
    "wrapped twice": lambda: Prefetcher(Prefetcher(LOADERS["persistent"]())),
    "list": lambda: [torch.tensor([n]) for n in range(4)],
}


def seed():
    for set_seed in (torch.manual_seed, random.seed, np.random.seed):
        set_seed(0)


def train(init, make, run_id, stop):
    """The batch of each step, with a draw such as dropout would make."""
    seed()
    batches, seen = runstore.cycle(make()), []
    with init(id=run_id) as run:
        run.register(batches=batches)
        for step in range(run.restore() + 1, stop + 1):
            seen.append((next(batches).tolist(), batches.epoch, torch.rand(()).item()))
            if step == stop:
                run.checkpoint(step)
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOADERS)
def test_a_resume_from_any_step_gets_the_unbroken_batches(init, kind):
    unbroken = train(init, LOADERS[kind], "unbroken", 11)
    pieces = [train(init, LOADERS[kind], "r", stop) for stop in (1, 3, 4, 5, 8, 11)]
    assert [step for piece in pieces for step in piece] == unbroken


def test_the_batches_are_those_of_a_plain_loop_over_epochs():
    seed()
    loader, expected = LOADERS["distributed"](), []
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        expected += [batch.tolist() for batch in loader]
    seed()
    batches = runstore.cycle(LOADERS["distributed"]())
    assert [next(batches).tolist() for _ in expected] == expected


def test_without_workers_a_resume_loads_no_earlier_batch(init):
    train(init, LOADERS["shuffled"], "r", 2)
    loader = LOADERS["shuffled"]()
    train(init, lambda: loader, "r", 3)
    assert loader.dataset.loads == 3


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_loader_can_be_registered_by_itself(init, workers):
    def epochs(run_id, stop):
        seed()
        loader, seen = StatefulDataLoader(Noisy(0), 3, shuffle=True, num_workers=workers), []
        with init(id=run_id) as run:
            run.register(loader=loader)
            step = run.restore()
            while True:
                for batch in loader:
                    seen.append((batch.tolist(), torch.rand(()).item()))
                    if (step := step + 1) == stop:
                        run.checkpoint(step)
                        return seen

    assert [step for stop in (2, 4, 7, 10) for step in epochs("r", stop)] == epochs("unbroken", 10)


def test_the_state_of_a_wrapper_from_before_wrappers_were_looked_into_still_loads():
    next(old := runstore.cycle(LOADERS["wrapped"]()))
    state = copy.deepcopy(old.state_dict()) | {"now": []}
    del state["before_last"], state["start"]["own"][:]
    (batches := runstore.cycle(LOADERS["wrapped"]())).load_state_dict(state)
    assert [len(next(batches)) for _ in range(4)] == [3, 3, 1, 3]


def test_a_loader_of_another_length_is_refused(init):
    train(init, LOADERS["shuffled"], "r", 2)
    with pytest.raises(RuntimeError, match="had 4 batches, and now has 3"):
        train(init, LOADERS["distributed"], "r", 3)


def test_what_cannot_be_cycled_is_refused():
    with pytest.raises(TypeError, match="again and again"):
        runstore.cycle(iter([1]))
    with pytest.raises(ValueError, match="no batches"):
        next(runstore.cycle([]))
