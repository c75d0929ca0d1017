import shutil


def test_results_at_the_end_and_at_the_best_checkpoint(init, maybe_compact, root):
    run = init(maximize="acc")
    for step, acc in ((1, 0.5), (2, 0.9), (3, 0.7)):
        run.log({"loss": -step, "note": f"at {step}"}, step)
        run.checkpoint(step)
        run.log({"acc": acc}, step)
    run.log({"test": 1}, 4)
    shutil.rmtree(root / "blobs")
    stored = maybe_compact().run("r")
    assert stored.results() == {"acc": 0.7, "loss": -3, "note": "at 3", "test": 1}
    best = stored.results("best")
    assert best == {"acc": 0.9, "loss": -2, "note": "at 2"}
    run.rewind(2)
    assert stored.results("last") == best


def test_the_best_results_are_not_those_of_later_epochs(init, maybe_compact):
    run = init(maximize="acc")
    for epoch, acc in enumerate([0.5, 0.9, 0.7], start=1):
        run.log({"loss": -epoch}, step=epoch * 100)
        run.log({"acc": acc}, step=epoch)
        run.checkpoint(epoch * 100)
        run.log({"after": epoch}, step=epoch)
    run.log({"test": 1}, step=0)
    assert maybe_compact().run("r").results("best") == {
        "acc": 0.9,
        "after": 2,
        "loss": -2,
        "test": 1,
    }


def test_load_gives_the_latest_at_a_step_whatever_its_kind(run, maybe_compact):
    for value, step in ((1, 0), ("text", 0), ("other", 1), (2, 1), (3, -1)):
        run.log({"k": value}, step)
    stored = maybe_compact().run("r")
    assert [stored.load("k", step) for step in (0, 1, None)] == ["text", 2, 3]


def test_each_label_that_can_be_edited_can_be_read(init, maybe_compact):
    init(project="p")
    run = maybe_compact().run("r")
    assert (run.project, run.name, run.tags, run.group, run.notes) == ("p", "r", (), None, None)
    run.edit(name="n", tags=["t"], group="g", notes="why")
    assert (run.name, run.tags, run.group, run.notes) == ("n", ("t",), "g", "why")
