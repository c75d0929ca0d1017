"""Serving a store, and reading and handling the page."""

import threading
import time
from contextlib import contextmanager

import pytest

from runstore.dashboard.server import Server
from runstore.dashboard.store import DashboardStore
from tests.support import wait_until

RESUMED = "adamw-lr0.001-s2"  # a run of the example's store
PATIENCE = 60_000  # milliseconds


@contextmanager
def serving(store, **options):
    server = Server(DashboardStore(store.path), port=0, **options)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        yield server.url
    finally:
        server.stop()
        thread.join()


def hide(page, hidden):
    """Tell a page that it is out of sight, or back. Headless Chromium never hides a tab itself."""
    script = """(value) => {
      Object.defineProperty(document, "hidden", { value, configurable: true });
      document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page.evaluate(script, hidden)


def card(page, key):
    return page.locator(f".card[data-key='{key}']")


def drawn(target, expression):
    """Wait until some JavaScript on the plot in `target` is true, and return its value.

    It has the picture's parts as variables, such as `lines`, `marks`, `x` and `y`.
    """
    script = f"(plot) => {{ try {{ with (plot.drawn) return {expression} }} catch {{}} }}"
    deadline = time.monotonic() + PATIENCE / 1000
    while time.monotonic() < deadline:
        if value := target.locator(".plot").first.evaluate(script):
            return value
        target.page.wait_for_timeout(100)
    pytest.fail(f"never true: {expression}")


def downloaded(page, control):
    """Click a control, and return the path of the file that it saves."""
    with page.expect_download() as download:
        control.click()
    return download.value.path()


def tab_to(page, target):
    """Press Tab until the target has the focus."""
    for _ in range(60):
        if target.evaluate("(one) => one === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail("Tab never reaches it")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def add_filter(page, field, operator, value):
    page.get_by_role("button", name="Filter", exact=True).click()
    page.get_by_label("Field").select_option(field)
    page.get_by_label("Test").select_option(operator)
    page.get_by_label("Value", exact=True).fill(value)
    page.keyboard.press("Enter")


def boxes_of(target):
    """All at one moment. An element that a redraw has just replaced has none."""
    boxes, script = [], "(all) => all.map((one) => one.getBoundingClientRect().toJSON())"

    def are_shown():
        boxes[:] = target.evaluate_all(script)
        return boxes and all(box["width"] for box in boxes)

    wait_until(are_shown)
    return boxes


def drag(page, target, start, end):
    """Between two points, given as shares of the target's width and height."""
    target.evaluate("(one) => one.scrollIntoView({block: 'nearest'})")
    (box,) = boxes_of(target)
    for (across, down), action in ((start, page.mouse.down), (end, page.mouse.up)):
        page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"], steps=4)
        action()
