"""Gives a dataset or collator that draws random numbers the same ones after a Trainer resumes.

Accelerate's loaders are one batch ahead. So the first batch after a checkpoint was loaded before
it, while the last batch was being taken, and has to be loaded that way again.
"""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from runstore.values.live import generators


class Batches:
    """Watches one process take its batches, and takes the last ones again after a restore."""

    def __init__(self) -> None:
        # Copies of the global generators from before the last batch was taken, to be registered.
        self.copies: dict[str, Any] = {
            "python": random.Random(0),
            "numpy": np.random.RandomState(0),
            "torch": torch.Generator(),
        }
        self._restored: dict[str, Any] | None = None
        self._to_replay = 0

    def note_restored(self) -> None:
        """Remember the global generators, which have just been restored."""
        self._restored = generators.global_state()

    def set_restored(self) -> None:
        """Put the global generators back as they were restored, unless that has been done."""
        if self._restored:
            generators.set_global_state(self._restored)
        self._restored = None

    def plan_replay(self, done: int) -> int:
        """Return how many of the batches that are done must not be skipped."""
        self._to_replay = min(done, 2)  # the first of them only starts the loader
        return self._to_replay

    def watching(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield the batches, after dropping those that are taken again."""
        copies = self.copies
        while self._to_replay:
            random.setstate(copies["python"].getstate())
            np.random.set_state(copies["numpy"].get_state())
            torch.set_rng_state(copies["torch"].get_state())
            next(batches, None)
            self._to_replay -= 1
            if not self._to_replay:
                self.set_restored()
        while True:
            copies["python"].setstate(random.getstate())
            copies["numpy"].set_state(np.random.get_state())
            copies["torch"].set_state(torch.get_rng_state())
            try:
                batch = next(batches)
            except StopIteration:
                return
            yield batch
