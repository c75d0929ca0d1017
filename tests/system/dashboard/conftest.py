import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.system.browser import chromium, dashboard
from tests.system.dashboard.pages import PATIENCE, serving

EXAMPLE = Path(__file__).parents[3] / "examples/dashboard_store.py"

expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="session")
def sweep(tmp_path_factory):
    """The address of a dashboard on the example's store."""
    project = tmp_path_factory.mktemp("project")
    command = [sys.executable, shutil.copy(EXAMPLE, project), project / "store"]
    subprocess.run(command, check=True, capture_output=True, cwd=project)
    with dashboard(project / "store") as address:
        yield address


@pytest.fixture
def own(store):
    """The address of a dashboard on the test's own store."""
    with serving(store) as address:
        yield address


@pytest.fixture
def page(browser):
    """It must raise nothing, ask no other host, and break no policy."""
    context = browser.new_context(
        viewport={"width": 1440, "height": 1100}, timezone_id="Asia/Tokyo"
    )
    context.grant_permissions(["clipboard-read"])
    context.set_default_timeout(PATIENCE)
    page, faults, hosts = context.new_page(), [], set()
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
    page.expose_function("refused", lambda what: faults.append(what))
    page.add_init_script(
        "addEventListener('securitypolicyviolation', (e) => refused(e.effectiveDirective))"
    )
    yield page
    context.close()
    assert not faults
    assert hosts - {None} == {"127.0.0.1"}
