"""How long `runstore ui` takes in Chromium.

It shows a store of 100 runs of 100,000 steps, one of 10,000 runs, and one of 2,000 metrics.
Chromium runs headless, on the same cores. A chart has its zoom and tooltips as soon as it is drawn.
A new server is first visited a second after it has printed its address.
"""

import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import stores
from common import print_machine, print_table
from playwright.sync_api import BrowserContext, Page

import runstore

sys.path.append(str(Path(__file__).parents[1]))
from tests.system.browser import chromium, dashboard

REPEATS = 5
ROW = ".runs tbody tr"
CHART = '.card[data-points]:not([data-points="0"])'

Timings = Iterator[tuple[str, list[float]]]

# The page notes the time itself, once the frame that first has a match is painted.
_WATCH = """
window.appears = (selector) => new Promise((resolve) => {
  const look = () => {
    if (!document.querySelector(selector)) return;
    changes.disconnect();
    requestAnimationFrame(() => setTimeout(() => resolve(Date.now() / 1000)));
  };
  const changes = new MutationObserver(look);
  changes.observe(document, { subtree: true, childList: true, attributes: true });
  look();
});
window.longest = 0;
new PerformanceObserver((tasks) => {
  for (const { duration } of tasks.getEntries()) longest = Math.max(longest, duration / 1000);
}).observe({ type: "longtask" });
"""


def new_page(browser: BrowserContext) -> Page:
    page = browser.new_page()
    page.set_viewport_size({"width": 1440, "height": 900})
    page.add_init_script(_WATCH)
    return page


def until(page: Page, selector: str, start: float) -> float:
    return page.evaluate("appears", selector) - start


def load(page: Page, address: str, selector: str) -> float:
    page.goto("about:blank")
    time.sleep(1)  # for the server to finish what the last page asked
    start = time.time()
    page.goto(address, wait_until="commit")
    return until(page, selector, start)


def first_chart(page: Page, address: str, case: str, repeats: int) -> Timings:
    yield f"First chart, {case}", [load(page, address, CHART) for _ in range(repeats)]


def charts(browser: BrowserContext, folder: str) -> Timings:
    run_ids = runstore.open(folder).sql("select run_id from runs")["run_id"]
    every = "&".join(f"show={run_id}" for run_id in run_ids)
    with dashboard(folder) as address, new_page(browser) as page:
        yield from first_chart(page, address, "new server and empty cache", 1)
        yield from first_chart(page, address, "10 runs shown", REPEATS)
        yield from first_chart(page, f"{address}#{every}", f"{len(run_ids)} runs shown", REPEATS)


def table(browser: BrowserContext, folder: str) -> Timings:
    with dashboard(folder) as address, new_page(browser) as page:
        address += "#view=runs"
        yield "Runs table, new server and empty cache", [load(page, address, ROW)]
        yield "Runs table", [load(page, address, ROW) for _ in range(REPEATS)]
        times = []
        for _ in range(REPEATS):
            page.locator(".runs table").evaluate("(table) => table.classList.add('old')")
            start = time.time()
            page.locator("th.number button").nth(2).dispatch_event("click")
            times.append(until(page, "table:not(.old) th.number[aria-sort]", start))
        yield "Sorting it by a metric", times


def wide(browser: BrowserContext) -> Timings:
    """Chromium reports only tasks of 50 ms or more, so 0 means that there was none."""
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(10):
            with runstore.init(store=folder, quiet=True, capture=False) as run:
                for _ in range(50):
                    run.log({f"layer{n // 20}/w{n}": random.random() for n in range(2000)})
        with dashboard(folder) as address, new_page(browser) as page:
            times = []
            for _ in range(REPEATS):
                load(page, address, CHART)
                for _ in range(5):
                    page.evaluate("document.querySelector('.content').scrollBy(0, 1e5)")
                    time.sleep(1)
                page.evaluate("location.hash = 'find=w1999'")
                until(page, f'{CHART}[data-key$="w1999"]', 0)
                times.append(page.evaluate("longest"))
            yield "Longest block of the page: load, scroll and search 2,000 metrics", times


def live(browser: BrowserContext) -> Timings:
    with tempfile.TemporaryDirectory() as folder, runstore.init(store=folder, quiet=True) as run:
        for _ in range(2):
            run.log({"loss": 1.0})
        with dashboard(folder) as address, new_page(browser) as page:
            load(page, address, CHART)
            times = []
            for points in range(3, 3 + 4 * REPEATS):
                time.sleep(random.random())  # so that it falls anywhere between two polls
                start = time.time()
                run.log({"loss": 1 / points})
                times.append(until(page, f'.card[data-points="{points}"]', start))
            yield "From `log()` to the point on the chart", times


def main(long: str, many: str) -> None:
    print_machine()
    with tempfile.TemporaryDirectory() as profile, chromium(profile) as browser:
        timings = [*charts(browser, long), *table(browser, many), *wide(browser), *live(browser)]
    rows = [(name, statistics.median(times), max(times)) for name, times in timings]
    print_table(["", "Median, s", "Slowest, s"], rows)


if __name__ == "__main__":
    main(str(stores.get("long")), str(stores.get("many")))
