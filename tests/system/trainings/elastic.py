"""A worker that opens its run without an id, saves step 100, reports, and trains until told."""

import os
import sys
import time
from pathlib import Path

import runstore
from runstore.record.attempt import elastic

folder, rank = Path(sys.argv[1]), os.environ["RANK"]
elastic.PATIENCE = 1 if (folder / "impatient").exists() else 300
if (folder / f"slow-rank-{rank}").exists():
    time.sleep(3)

with runstore.init(capture=False) as run:
    run.register(state={"rank": rank})
    step = run.restore()
    (folder / f"{rank}.opened").touch()
    if not step:
        # A checkpoint that came sooner would be restored by a rank that is slow to start.
        while len(list(folder.glob("*.opened"))) < int(os.environ["WORLD_SIZE"]):
            time.sleep(0.05)
        run.checkpoint(100)
    temp_file = folder / f"{rank}.draft"
    temp_file.write_text(
        f"{run.id} {step} {os.environ['TORCHELASTIC_RESTART_COUNT']} {os.getpid()}"
    )
    temp_file.rename(temp_file.with_suffix(".report"))
    while not (folder / "stop").exists():
        run.log({"loss": 1.0})
        time.sleep(0.1)
