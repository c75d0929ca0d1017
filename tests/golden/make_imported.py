"""Makes `imported`, a store that the first release (commit eb8f20a) has imported logs into.

Run it from the repository, with that release first on the path:

    PYTHONPATH=RELEASE:. python tests/golden/make_imported.py
"""

import os
import shutil
import tempfile
from pathlib import Path

import runstore
from tests.interchange.imports.logs import write_logs

if __name__ == "__main__":
    (target := Path(__file__).resolve().with_name("imported")).mkdir()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_logs()
        store = runstore.open(target)
        store.import_("logs")
        store.import_(["logs/runs/export.csv", "logs/sacred/metrics.json", "logs/updates/loss.csv"])
        store.import_("logs/sb3/progress.csv", step="time/total_timesteps")
        store.import_("logs/spinningup/progress.txt")
    shutil.rmtree(target / "index", ignore_errors=True)
