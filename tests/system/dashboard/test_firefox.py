"""A smoke test in Firefox, which is driven through its own protocol, Marionette."""

import json
import shutil
import socket
import subprocess
from contextlib import contextmanager

from tests.support import HANG, wait_until
from tests.system.dashboard.pages import RESUMED

# What is on the page once each view has drawn.
VIEWS = {
    "": "one('.card .plot').drawn.lines.length === 10",
    "by=seeds&find=test": "one('.error-mark').offsetWidth",
    "view=runs": "all('.runs tbody tr').length === 18",
    "view=media&key=samples": "one('figure img').naturalWidth",
    "view=media&key=weights": "one('.heat').drawn && one('.bins').drawn",
    "view=media&key=predictions": "all('.samples tbody tr').length === 12",
    "view=sweep": "one('.parallel .plot').drawn && one('.scatter .plot').drawn.dots.length === 18",
    f"view=compare&a={RESUMED}&b=sgd-lr0.001-s0": "text().includes('The source is the same.')",
    "view=sql": "all('.answer tbody tr').length === 2",
    f"view=run&run={RESUMED}": "text().includes('differs')",
    f"view=run&run={RESUMED}&tab=system": "one('.plot').drawn",
}
_HELPERS = """
const all = (selector) => [...document.querySelectorAll(selector)];
const [one, text] = [(selector) => all(selector)[0], () => document.body.textContent];
"""


@contextmanager
def firefox(profile):
    """Gives a function that sends a command. All but loopback goes to a proxy that refuses."""
    path = next(filter(None, map(shutil.which, ("firefox-esr", "firefox"))), None)
    assert path, "Firefox is not on the PATH"
    with socket.socket() as dead_end:
        dead_end.bind(("127.0.0.1", 0))
        preferences = {
            "marionette.port": 0,
            "network.dns.disabled": True,
            "network.trr.mode": 5,
            "network.proxy.type": 1,
            "network.proxy.socks": "127.0.0.1",
            "network.proxy.socks_port": dead_end.getsockname()[1],
            "network.proxy.socks5_remote_dns": True,
            "network.proxy.failover_direct": False,
            "network.proxy.allow_bypass": False,
        }
        lines = (f'user_pref("{name}", {json.dumps(v)});\n' for name, v in preferences.items())
        (profile / "user.js").write_text("".join(lines))
        command = [path, "--headless", "--marionette", "--no-remote", "--profile", profile]
        environment = {"HOME": str(profile), "MOZ_CRASHREPORTER_DISABLE": "1"}
        with subprocess.Popen(command, env=environment) as process:
            try:
                port = profile / "MarionetteActivePort"
                wait_until(lambda: port.exists() and port.read_text())
                with socket.create_connection(("127.0.0.1", int(port.read_text())), HANG) as line:
                    yield _session(line.makefile("rwb"))
            finally:
                process.terminate()


def _session(stream):
    def receive():
        return json.loads(stream.read(int(b"".join(iter(lambda: stream.read(1), b":")))))

    def send(command, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        stream.write(b"%d:%s" % (len(message), message))
        stream.flush()
        _, _, error, result = receive()
        assert not error, error
        return result

    receive()
    send("NewSession")
    return send


def test_every_view_draws_and_a_chart_has_its_tooltip_and_zoom(sweep, tmp_path):
    (profile := tmp_path / "profile").mkdir()
    with firefox(profile) as send:

        def run(script):
            return send("ExecuteScript", script=_HELPERS + script, args=[])["value"]

        def until(test):
            wait_until(lambda: run(f"try {{ return Boolean({test}) }} catch {{}}"))

        send("Navigate", url=sweep)
        run("""
            window.faults = [];
            for (const name of ['error', 'unhandledrejection', 'securitypolicyviolation'])
                addEventListener(name, (e) => faults.push(String(e.message ?? e.reason ?? name)));
        """)
        until(VIEWS[""])
        box = run("return one('.card .plot').getBoundingClientRect().toJSON()")
        left, y = int(box["x"] + 100), int(box["y"] + 50)
        moves = [{"type": "pointerMove", "x": x, "y": y} for x in (left, left + 80, left + 90)]
        down, up = ({"type": f"pointer{way}", "button": 0} for way in ("Down", "Up"))
        actions = [moves[0], down, moves[1], up, moves[2]]
        send("PerformActions", actions=[{"type": "pointer", "id": "mouse", "actions": actions}])
        until("one('.card .plot').drawn.x.range[1] < 1500 && !one('.tooltip').hidden")
        for view, test in VIEWS.items():
            run(f"location.hash = {json.dumps(view)}")
            until(f"{test} && one('.banner').hidden")
        assert run("return faults") == []
