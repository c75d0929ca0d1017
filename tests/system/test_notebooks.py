from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """Runs a notebook in a kernel that keeps its files in the test's folder."""
    for variable in ("HOME", "IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))

    def outputs_of(notebook):
        NotebookClient(notebook, timeout=300, startup_timeout=300).execute()
        return [output for cell in notebook.cells for output in cell.get("outputs", ())]

    return outputs_of


def test_there_are_four_notebooks():
    assert [path.stem for path in NOTEBOOKS] == ["release", "resume", "sweep", "tour"]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_has_no_stored_output_and_runs_without_a_warning(path, execute):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    outputs = execute(notebook)
    assert [output.text for output in outputs if "Warning" in output.get("text", "")] == []
    shown = {kind for output in outputs for kind in output.get("data", ())}
    assert {"text/html", "application/vnd.plotly.v1+json"} <= shown


def test_jupysql_queries_the_views(run, execute):
    run.log({"acc": 0.75})
    cells = [
        # JupySQL fails to load beside a PySpark that lacks its extra "connect".
        "import sys\nsys.modules['pyspark'] = None",
        "import runstore\nconnection = runstore.open().duckdb()",
        "%load_ext sql\n%sql connection",
        "found = %sql select run_id, value from metrics join runs using (run_id)",
        "print(found.PolarsDataFrame().rows())",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    assert execute(notebook)[-1].text == "[('r', 0.75)]\n"
