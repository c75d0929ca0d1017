"""The package uses only what the oldest torch that it allows has."""

import ast
import re
import tomllib
from pathlib import Path

REPO = Path(__file__).parents[1]
OLDEST = "2.4"
# Each was looked up in that version. Do so for a new name, or raise the bound.
NAMES = """
Generator Size Tensor Tensor.__torch_dispatch__ _make_per_channel_quantized_tensor
_make_per_tensor_quantized_tensor add backends backends.mps backends.mps.is_available cat cuda
cuda.device_count cuda.get_rng_state_all cuda.init cuda.is_initialized cuda.set_rng_state_all
cuda.synchronize device distributed distributed.get_world_size distributed.is_initialized dtype
empty equal float32 float64 from_numpy get_rng_state int32 long manual_seed mps
mps.current_allocated_memory mps.get_rng_state mps.set_rng_state nn nn.Module nn.parameter
nn.parameter.is_lazy no_grad optim optim.AdamW optim.Optimizer optim.lr_scheduler
optim.lr_scheduler.CosineAnnealingLR optim.lr_scheduler.LRScheduler qint32 qint8 quint8 randperm
save set_num_threads set_rng_state sparse_coo sparse_coo_tensor sparse_csc sparse_csc_tensor
sparse_csr sparse_csr_tensor stack strided tensor xpu xpu.is_initialized
"""


def names_in_use():
    """Such as `cuda.init`, for each attribute of a variable named `torch`."""
    for path in (REPO / "runstore").rglob("*.py"):
        if "torch." in (source := path.read_text()):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Attribute):
                    if match := re.fullmatch(r"torch\.([\w.]+)", ast.unparse(node)):
                        yield match[1]


def test_every_name_is_in_the_oldest_torch():
    project = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["torch"] == [f"torch>={OLDEST}"]
    used = set(names_in_use())
    assert "nn.Module" in used
    assert used - set(NAMES.split()) == set()
