"""How long `runstore ui` takes in Chromium.

It shows a store of 100 runs of 100,000 steps, and one of 10,000 runs. Chromium runs headless, on
the same cores. A chart is first drawn as plain SVG, with its real lines and axes, and then by
plotly.js, which adds zoom and tooltips: both are timed. Chromium keeps plotly.js compiled only
after a second visit. A new server is first visited a second after it has printed its address.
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
PLOTLY = ".card .scatterlayer .js-line"
LINES = f'.card .sketch .curve[d*="L"], {PLOTLY}'

Timings = Iterator[tuple[str, list[float]]]

# The page notes the time itself, once the frame that first has a match is painted.
_WATCH = """
window.appears = (selector) => new Promise((resolve) => {
  const look = () => document.querySelector(selector)
    ? setTimeout(() => resolve(Date.now() / 1000))
    : requestAnimationFrame(look);
  requestAnimationFrame(look);
});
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
    lines, plotly = [], []
    for _ in range(repeats):
        lines.append(load(page, address, LINES))
        plotly.append(until(page, PLOTLY, page.evaluate("performance.timeOrigin") / 1000))
    yield f"First chart's lines and axes, {case}", lines
    yield f"The same with zoom and tooltips, {case}", plotly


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


def live(browser: BrowserContext) -> Timings:
    with tempfile.TemporaryDirectory() as folder, runstore.init(store=folder, quiet=True) as run:
        for _ in range(2):
            run.log({"loss": 1.0})
        with dashboard(folder) as address, new_page(browser) as page:
            load(page, address, PLOTLY)
            times = []
            for points in range(3, 3 + 4 * REPEATS):
                time.sleep(random.random())  # so that it falls anywhere between two polls
                start = time.time()
                run.log({"loss": 1 / points})
                times.append(until(page, f'.card[data-points="{points}"]', start))
            yield "From `log()` to the point on the chart", times


def main(long: str, many: str) -> None:
    print_machine("plotly")
    with tempfile.TemporaryDirectory() as profile, chromium(profile) as browser:
        timings = [*charts(browser, long), *table(browser, many), *live(browser)]
    rows = [(name, statistics.median(times), max(times)) for name, times in timings]
    print_table(["", "Median, s", "Slowest, s"], rows)


if __name__ == "__main__":
    main(str(stores.get("long")), str(stores.get("many")))
