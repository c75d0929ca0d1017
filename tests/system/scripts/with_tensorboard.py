"""The argument is the module that has the SummaryWriter."""

import importlib
import sys

import numpy as np
import torch

SummaryWriter = importlib.import_module(sys.argv[1]).SummaryWriter
pixels = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)

with SummaryWriter("logs") as writer:
    for step in range(6):
        writer.add_scalar("loss", torch.tensor(step / 4), step)
with SummaryWriter("logs", purge_step=3, filename_suffix=".2") as writer:
    writer.add_scalar("loss", 9, global_step=3)
    writer.add_scalar("stepless", np.float32(2))
    writer.add_scalars("acc", {"train": 0.5, "val": 0.25}, 4)
    writer.add_text("note", "hello", 4)
    writer.add_image("chw", torch.from_numpy(pixels).permute(2, 0, 1), 4)
    writer.add_image("hwc", pixels, 4, dataformats="HWC")
    writer.add_image("hw", np.eye(4), 4, dataformats="HW")
    writer.add_histogram("weights", torch.arange(10.0), 4, bins=5)
    if sys.argv[1] != "tensorboardX":  # which would need soundfile
        writer.add_audio("sound", torch.linspace(-1, 1, 80), 4, sample_rate=8000)
    writer.flush()
