"""Whether this process trains on an accelerator, found out without starting one."""

import sys


def in_use() -> bool | None:
    """Whether a GPU or TPU is in use, or None if that cannot be told."""
    if any(name in sys.modules for name in ("libtpu", "torch_xla")):
        return True
    if not (torch := sys.modules.get("torch")):
        return None
    uses_mps = torch.backends.mps.is_available() and torch.mps.current_allocated_memory() > 0
    if uses_mps or torch.cuda.is_initialized() or torch.xpu.is_initialized():
        return True
    return None if any(name in sys.modules for name in ("jax", "tensorflow")) else False
