import subprocess
import sys
from pathlib import Path

import pytest

import runstore

SCRIPT = """
import logging, runstore
runstore.init(id="r", secrets=["hunter22", "hunter22-longer", ""])
print("the key is hunter22-longer")
logging.warning("and %s", "hunter22")
raise ValueError("hunter22 was refused")
"""


@pytest.mark.slow
def test_secrets_are_hidden_in_all_that_is_recorded_unasked(root):
    Path("project").mkdir()
    Path("project/train.py").write_text("")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "start"]):
        subprocess.run(["git", *identity, *command], cwd="project", check=True, capture_output=True)
    Path("project/train.py").write_text(SCRIPT)
    command = [sys.executable, "project/train.py", "-k", "hunter22"]
    assert "hunter22-longer" in subprocess.run(command, capture_output=True, text=True).stdout

    store = runstore.open(root)
    store.run("r").export_source("source")
    found = store.run("r").provenance()
    assert found["command"][-2:] == ["-k", "<hidden>"]
    assert '+print("the key is <hidden>")' in found["git_diff"]
    assert 'secrets=["<hidden>", "<hidden>", ""]' in Path("source/train.py").read_text()
    assert {"the key is <hidden>", "and <hidden>"} <= set(store.sql("from console")["text"])
    assert "<hidden> was refused" in store.sql("select traceback from attempts").item()
    assert "hunter22" not in "".join(store.sql("select payload from events")["payload"])
