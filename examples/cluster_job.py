"""A run that is prepared on the submit host, and trained by a job from its source snapshot.

id=$(python cluster_job.py submit)
runstore source $id code && python code/cluster_job.py job $id
"""

import logging
import sys

import numpy as np

import runstore

if sys.argv[1] == "submit":
    print(runstore.prepare("denoise", "baseline", {"lr": 0.3, "steps": 20}, tags=["draft"]))
    sys.exit()

logging.basicConfig(level=logging.INFO)
with runstore.init("denoise", id=sys.argv[2], resume="must", minimize="error_val") as run:
    clean = np.random.default_rng(0).random((4, 16, 16))
    state = {"guess": np.zeros_like(clean), "rng": np.random.default_rng(1)}
    run.register(state=state)
    for step in range(run.restore() + 1, run.config.steps + 1):
        noisy = clean + state["rng"].normal(0, 0.1, clean.shape)
        state["guess"] += run.config.lr * (noisy - state["guess"])
        metrics = {"error": np.abs(state["guess"] - clean).mean(), "solver": object()}
        run.log(metrics, step, suffix="_val", skip_invalid=True)
        if step % 5 == 0:
            logging.info("saving step %d", step)
            run.checkpoint(step)

    # What is logged at a checkpoint's step is among its outputs.
    step = run.load_state("best")
    images = {f"guess{n}": runstore.Image(x, range="auto") for n, x in enumerate(state["guess"])}
    run.log(images, step, prefix="inference/", progress=True)
    run.edit(tags=["done"], notes=f"best at step {step}")
