"""It prints what it is told, so that the real package and the drop-in can be compared."""

import json
from pathlib import Path

import comet_ml
import numpy as np

experiment = comet_ml.OfflineExperiment(
    project_name="p", experiment_key="k" * 32, offline_directory="comet", log_env_details=False
)
experiment.set_name("n")
experiment.add_tag("a")
experiment.add_tags(["b"])
experiment.log_parameter("lr", 0.1)
experiment.log_parameters({"depth": 2}, prefix="net")
experiment.log_metric("loss", 1.0, step=1)
experiment.log_metrics({"loss": 0.5, "acc": np.float32(0.25)}, step=2)
experiment.log_metrics({"loss": 2}, prefix="ema")
with experiment.validate():
    experiment.log_parameter("batch", 8)
    experiment.log_metric("acc", 0.75, step=5)
experiment.log_text("hello", step=6)
experiment.log_image(
    np.arange(60, dtype=np.uint8).reshape(4, 5, 3), "picture", image_minmax=(0, 255)
)
Path("a.txt").write_text("a")
experiment.log_asset("a.txt")
told = [experiment.get_key(), experiment.get_name(), sorted(experiment.get_tags())]
told += [experiment.get_parameter("lr"), experiment.get_metric("loss"), experiment.curr_step]
told += [experiment.disabled, comet_ml.get_running_experiment() is experiment]
experiment.end()
print(json.dumps(told))
