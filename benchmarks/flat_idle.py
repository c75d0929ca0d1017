"""What a dashboard that nobody touches asks of a network file system, in calls a second.

The page runs in Chromium. The store is on this disk, which runstore is told is not local, and the
calls are counted in Python. Its idle runs are links to those of a larger store. Give other numbers
of runs to choose.
"""

import os
import random
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import stores
from common import print_machine, print_table
from playwright.sync_api import Browser, Page

import runstore
from runstore.storage import host

sys.path.append(str(Path(__file__).parents[1]))
from tests.metadata_calls import metadata_calls
from tests.system.browser import chromium
from tests.system.dashboard.pages import PATIENCE, hide, serving

SECONDS = 10  # of counting
SETTLING = 4  # seconds, in which a tab that has just opened asks what it needs once
LIVE = 5  # runs
CHART = '.card[data-key="live"]'


def link_runs(root: Path, count: int) -> None:
    source = stores.get("many" if count <= stores.SIZES["many"].runs else "many-x10")
    (root / "runs").mkdir()
    (root / "index").mkdir()
    for name in ("runstore.json", "index/overview"):
        shutil.copy(source / name, root / name)
    for number in range(count):
        os.symlink(source / f"runs/run{number}", root / f"runs/run{number}")


def opened(browser: Browser, address: str, selector: str) -> Page:
    page = browser.new_page()
    page.set_default_timeout(PATIENCE)
    page.goto(address)
    page.wait_for_selector(selector)
    return page


def rate(root: Path) -> float:
    time.sleep(SETTLING)
    with metadata_calls(root) as calls:
        time.sleep(SECONDS)
    return len(calls) / SECONDS


def slowest_update(page: Page, run: runstore.Run) -> float:
    times = []
    for _ in range(8):
        time.sleep(random.random())  # so that it falls anywhere between two refreshes
        points, start = page.get_attribute(CHART, "data-points"), time.perf_counter()
        run.log({"live": 1.0})
        page.wait_for_selector(f'{CHART}:not([data-points="{points}"])')
        times.append(time.perf_counter() - start)
    return max(times)


def measure(browser: Browser, count: int) -> list[object]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        link_runs(root := Path(folder), count)
        with patch.object(host, "is_local", lambda _: False):
            address = stack.enter_context(serving(runstore.open(root)))
        tabs = [opened(browser, address, ".card[data-points]")]
        one = rate(root)
        tabs.append(opened(browser, f"{address}#view=runs", ".runs tbody tr"))
        tabs.append(opened(browser, f"{address}#view=run&run=run1", ".run-head h1"))
        three = rate(root)
        for tab in tabs:
            hide(tab, True)
        hidden = rate(root)

        # In another folder's name, so that the writers' own calls are not counted.
        (alias := Path(stack.enter_context(tempfile.TemporaryDirectory()), "store")).symlink_to(
            root
        )
        for _ in range(LIVE):
            run = stack.enter_context(runstore.init(store=alias, quiet=True, capture=False))
            for _ in range(2):
                run.log({"live": 1.0})
        hide(tabs[0], False)
        tabs[0].wait_for_selector(f'{CHART}[data-points="{2 * LIVE}"]')
        row = [f"{count:,}", one, three, hidden, rate(root), slowest_update(tabs[0], run)]
        for tab in tabs:
            tab.close()
        return row


if __name__ == "__main__":
    print_machine()
    with chromium() as running:
        rows = [measure(running, int(count)) for count in sys.argv[1:] or (2000, 20_000)]
    header = ["Runs", "One tab", "Three tabs", "Hidden", f"{LIVE} live runs on screen"]
    print_table([*header, "Slowest update, s"], [*rows, ["Target", 100, 100, 0, 100, 2]])
