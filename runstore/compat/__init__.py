"""Drop-ins for wandb, TensorBoard's SummaryWriter and Comet, which write to the default store.

Import one by its name here, or call `install` to have the real names lead to them.
"""

from runstore.compat.hook import install

__all__ = ["install"]
