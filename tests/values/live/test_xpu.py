"""The generators of Intel's GPUs, with a stand-in for the devices."""

from unittest import mock

import pytest
import torch

from runstore import RunstoreWarning


def test_they_are_saved_and_restored_as_those_of_cuda_are(run, monkeypatch):
    xpu, states = mock.create_autospec(torch.xpu), [torch.tensor([1]), torch.tensor([2])]
    xpu.get_rng_state_all.return_value, xpu.device_count.return_value = states, 2
    with monkeypatch.context() as patch:
        patch.setattr(torch, "xpu", xpu)
        run.checkpoint(1)
        run.restore()
        xpu.assert_has_calls([mock.call.init(), mock.call.set_rng_state_all(states)])
    with pytest.warns(RunstoreWarning, match="2 XPU devices and this process sees"):
        run.restore()
