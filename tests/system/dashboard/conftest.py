import fcntl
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
def window():
    """One page for a module's tests, since a new window costs as much as a short test."""
    with chromium() as browser:
        context = browser.new_context(timezone_id="Asia/Tokyo", permissions=["clipboard-read"])
        context.set_default_timeout(PATIENCE)
        page, faults, hosts = context.new_page(), [], set()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        page.expose_function("refused", lambda what: faults.append(what))
        page.add_init_script(
            "addEventListener('securitypolicyviolation', (e) => refused(e.effectiveDirective))"
        )
        yield page, faults, hosts


@pytest.fixture(scope="session")
def sweep(tmp_path_factory, worker_id):
    """The address of a dashboard on the example's store, which the first worker makes for all."""
    own = tmp_path_factory.getbasetemp()
    (project := (own if worker_id == "master" else own.parent) / "example").mkdir(exist_ok=True)
    with project.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (project / "store").exists():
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
def page(window):
    """It must raise nothing, ask no other host, and break no policy."""
    page, faults, hosts = window
    page.set_viewport_size({"width": 1440, "height": 1100})
    page.emulate_media(color_scheme="light")
    faults.clear()
    hosts.clear()
    yield page
    page.unroute_all(behavior="ignoreErrors")
    page.evaluate("try { localStorage.clear(), sessionStorage.clear() } catch {}")
    page.goto("about:blank")
    page.context.clear_cookies()
    assert not faults
    assert hosts - {None} == {"127.0.0.1"}
