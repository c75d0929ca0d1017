"""A store with a little of all that another engine could get wrong."""

import math

import runstore


def fill(root):
    """Returns the run that is left open."""

    def init(run_id, **arguments):
        return runstore.init(id=run_id, store=root, quiet=True, capture=False, **arguments)

    def train(run, steps, sign=1):
        for step in steps:
            run.log({"loss": sign / step, "损失/it's": math.nan if step % 2 else math.inf}, step)
            if step == 2:
                run.checkpoint(step)

    for run_id in ("001234567", "_resumed", "deleted", "open"):
        with init(run_id, config={"lr": 0.1, "opt": {"name": "adam"}}, tags=["t"]) as run:
            train(run, range(1, 6))
    with init("_resumed") as run:
        train(run, range(run.restore() + 1, 5), sign=-1)
    store = runstore.open(root)
    with init("fork", fork=store.run("deleted").checkpoint()) as run:
        train(run, range(run.restore() + 1, 4), sign=2)
    store.delete("deleted")
    run = init("open")
    train(run, range(run.restore() + 1, 4), sign=3)
    for run_id in ("_resumed", "open"):
        store.run(run_id).edit(keys={"损失/it's": "renamed"})
    store.run("fork").edit(keys={"损失/it's": None})
    return run
