"""These tests need other tools or services. One that is missing is a failure, not a skip."""

import os

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    COMET_AUTO_LOG_DISABLE="1",
    COMET_ERROR_TRACKING_ENABLE="false",
    COMET_START_ONLINE="false",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",  # importing bitsandbytes would ask the hub for a kernel
    MLFLOW_DISABLE_TELEMETRY="true",
    PLOOMBER_STATS_ENABLED="false",
    PLOOMBER_VERSION_CHECK_DISABLED="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_INIT_TIMEOUT="300",
    WANDB_MODE="offline",
    WANDB__SERVICE_WAIT="300",
)

# They take minutes, much of it waiting. At the end they would keep the other workers idle.
FIRST = ("test_slurm.py", "test_installs.py", "test_nfs.py", "test_world_size.py")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in FIRST)
