"""`runstore demo`."""

from runstore.cli.options import StoreOption


def demo(store: StoreOption = None) -> None:
    """Train a small sweep, kill one run, resume it, and query the results."""
    from runstore.demo import run_demo

    run_demo(store)
