"""`cycle` over the loaders that Accelerate and Fabric have wrapped."""

import pytest
from torch.utils import data

from tests.record.checkpoints.test_cycling import LOADERS, train

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|set_vital)")


@pytest.fixture
def accelerate():
    import accelerate

    yield accelerate
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def check_resumes(init, make):
    unbroken = train(init, make, "unbroken", 11)
    pieces = [train(init, make, "r", stop) for stop in (1, 3, 4, 5, 8, 11)]
    assert [step for piece in pieces for step in piece] == unbroken


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        *((kind, None) for kind in ("shuffled", "own generator", "persistent", "distributed")),
        ("persistent", "dispatch_batches"),
        ("shuffled", "use_seedable_sampler"),
    ],
)
def test_accelerates_loaders_resume(init, accelerate, kind, option):
    config = accelerate.DataLoaderConfiguration(**{option: True} if option else {})
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    check_resumes(init, lambda: accelerator.prepare(LOADERS[kind]()))


@pytest.mark.parametrize("workers", [0, 1])
def test_accelerates_stateful_loaders_resume(init, accelerate, workers):
    config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    arguments = {"shuffle": True, "num_workers": workers, "persistent_workers": bool(workers)}
    check_resumes(init, lambda: accelerator.prepare(data.DataLoader(range(10), 3, **arguments)))


@pytest.mark.parametrize("kind", ["shuffled", "persistent", "distributed"])
def test_fabrics_loaders_resume(init, kind):
    from lightning.fabric import Fabric

    check_resumes(init, lambda: Fabric(accelerator="cpu").setup_dataloaders(LOADERS[kind]()))
