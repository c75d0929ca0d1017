import math

import pytest

from runstore.history.checkpoints.verdicts import Comparison, is_of_the_machine

OF_THE_MACHINE = """time dt step_time iter_ms data_time train_runtime elapsed eta tok/s it/s img/s
tokens_per_sec train/samples_per_second tokens_per_s stepsPerSecond throughput fps SPS tps wps mfu
tflops time/total_timesteps perf/step gpu_mem max_memory_allocated mem_GiB peakGB vram rss_mb
gpu_util epoch_duration latency wall t_data seconds hours cpu_percent total_flos _runtime speed
timestamp system/power"""
OF_THE_TRAINING = """loss train/loss val/acc lr learning_rate grad_norm tokens epoch step ppl bpb
reward kl entropy losses/value_loss top1 f1 mAP_s@50 ms_ssim ema_loss beta temperature_loss
steps samples loss_min iou psnr momentum"""


def test_names_of_times_speeds_and_memory_are_known():
    assert [name for name in OF_THE_MACHINE.split() if not is_of_the_machine(name)] == []
    assert [name for name in OF_THE_TRAINING.split() if is_of_the_machine(name)] == []


def verdict(*changes, accelerated=False):
    """Judge steps at which each key was 1, and is now off by the amounts given."""
    before = [(n, key, 1.0) for n, change in enumerate(changes, 11) for key in change]
    comparison = Comparison(10, before, accelerated)
    for step, change in enumerate(changes, 11):
        comparison.add(step, {key: 1 + by for key, by in change.items()})
    return comparison.verdict


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([{"loss": 0}], "identical"),
        ([{"loss": 0}, {"loss": 1e-3}], "differs"),
        ([{"loss": math.nan}], "differs"),
        ([{"loss": 10.0**-n} for n in range(7, 0, -1)], "close"),  # noise that grows
        ([{"loss": 1e-7}, {"loss": 1e-2}], "differs"),  # a mistake on top of noise
        ([{"loss": 1e-7, "acc": 0.1}], "close"),
        ([{"loss": 1e-7, "acc": 0}, {"loss": 0, "acc": 0.1}], "close"),
        ([{"loss": 1e-7, "lr": 0.1}], "differs"),
    ],
)
def test_a_difference_is_judged_by_how_it_starts(changes, expected):
    assert verdict(*changes) == expected


def test_an_accelerator_rounds_more():
    assert verdict({"loss": 1e-3}, accelerated=True) == "close"
    assert verdict({"loss": 3e-2}, accelerated=True) == "differs"
