import contextlib
import csv
import io
import json
import math
import os
import subprocess
import sys
import warnings

import duckdb
import pytest
from markdown_it import MarkdownIt

from runstore.cli import main
from runstore.query.runs import recent
from tests.support import python, weights


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command in this process, and gives its output, or else its error."""

    def call(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["runstore", *arguments])
        monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
        with pytest.raises(SystemExit) as exit:
            main()
        out, err = capsys.readouterr()
        assert bool(exit.value.code) == fails, err
        return err if fails else out

    return call


@pytest.fixture
def sweep(init):
    for run_id, lr, seed, accs in (
        ("a", 0.1, 0, [0.2, 0.6, 0.4]),
        ("b", 0.1, 1, [0.8, 0.5]),
        ("c", 0.001, 0, [0.9, math.nan]),
        ("d", 0.001, 1, []),
    ):
        config = {"lr": lr, "seed": seed, "amp": bool(seed), "data": "same"}
        with init(id=run_id, config=config, tags=["odd"] * seed) as run:
            for step, acc in enumerate(accs):
                run.log({"val/acc": acc, "epoch": 10 * step}, step=step)


def ids(table):
    return "".join(line.split()[0] for line in table.splitlines()[2:])


def test_ls_filters_sorts_and_chooses_columns(cli, sweep):
    for options, expected in (
        ("--config lr=1e-3", "cd"),
        ("--config lr=.1 --config lr=0.001 --config amp=True --status finished", "bd"),
        ("--tag odd --project default --reverse", "db"),
        ("--sort val/acc", "abcd"),
        ("--sort val/acc --reverse", "bacd"),
        ("--sort val/acc:max --reverse --limit 2", "cb"),
        ("--sort lr --columns group", "cdab"),
    ):
        assert ids(cli("ls", *options.split())) == expected, options
    chosen = cli("ls", "--columns", "lr,val/acc:min", "--tag", "odd", "--format", "csv")
    assert chosen == "run_id,lr,val/acc:min\nb,0.1,0.5\nd,0.001,\n"


def test_best_ranks_runs_or_means_over_seeds(cli, sweep):
    table = cli("best", "val/acc")
    assert (ids(table), table.split()[:7]) == (
        "cba",
        [*["run_id", "value", "step", "lr", "seed", "amp"], "-" * 6],
    )
    assert ids(cli("best", "val/acc", "--mode", "min", "--config", "seed=0")) == "ac"
    means = json.loads(cli("best", "val/acc", "--by", "lr", "--format", "json"))
    assert [(row["lr"], row["mean"], row["count"]) for row in means] == [
        (0.001, 0.9, 1),
        (0.1, 0.7, 2),
    ]
    at_best = cli("best", "val/acc", "--metrics", "--format", "csv").splitlines()
    assert (at_best[0], at_best[-1]) == ("run_id,step,val/acc,epoch", "a,1,0.6,10.0")


def test_diff(cli, sweep):
    assert cli("diff", "a", "c", "--format", "csv") == "key,a,c\nlr,0.1,0.001\n"


def test_plot_draws_a_spike_and_a_gap(cli, run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "31")
    monkeypatch.setenv("LINES", "20")
    for step in range(1000):
        run.log({"loss": 8 if step == 260 else math.nan if 490 < step < 760 else 1}, step=step)
    title, top, *_, bottom, _, ticks, legend = cli("plot", "loss").splitlines()
    assert (title, top, bottom) == ("loss", "         8|     *", "         1|**********     *****")
    assert (ticks.split(), legend.split()) == (["0", "999"], ["*", "r", "last", "1"])


def test_plot_takes_groups_axes_and_filters(cli, sweep, monkeypatch):
    drawn = cli("plot", "val/acc", "--by", "lr", "--x", "epoch", "--log", "--config", "seed=0")
    ticks, first, second = (line.split() for line in drawn.splitlines()[-3:])
    assert (ticks, first[1], second[1:]) == (["0", "20"], "lr=0.001", ["lr=0.1", "last", "0.4"])
    assert "no finite value" in cli("plot", "val/acc", "d")
    monkeypatch.setattr("runstore.cli.watching._MAX_CURVES", 2)
    assert "newest 2 of 3 runs" in cli("plot", "val/acc", "--x", "time")


def test_tail_prints_the_last_events_and_no_escape_codes(cli, init, maybe_compact):
    with init() as run:
        for step in range(20):
            run.log({"loss": step / 2}, step=step)
        run.log({"note": "\x1b]0;title\x07\u202e"}, step=19)
        run.checkpoint()
    maybe_compact()
    assert [line[10:] for line in cli("tail", "r", "-n", "4").splitlines()] == [
        "step 19  loss 9.5",
        "step 19  note \\x1b]0;title\\x07\\u202e",
        "-- checkpointed at step 19",
        "-- attempt 1 finished",
    ]
    assert len(cli("tail", "r", "-n", "15", "--type", "metrics").splitlines()) == 15
    assert cli("tail", "r", "-n", "0", "-f") == ""


@pytest.mark.slow
def test_tail_follows_until_the_run_ends(run):
    run.log({"x": 1}, step=1)
    command = [sys.executable, "-m", "runstore", "tail", "r", "-f", "--type", "metrics"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as tail:
        try:
            assert tail.stdout.readline().endswith("step 1  x 1\n")
            run.log({"x": 2}, step=2)
        finally:
            run.finish()
        rest, status = tail.communicate(timeout=120)
    assert (rest[10:], tail.returncode) == ("step 2  x 2\n", 0)
    assert "finished" in status


def test_tail_keeps_the_order_of_what_is_logged_while_it_starts(cli, run, monkeypatch):
    look_back = recent.events

    def late(*arguments):
        for step in range(5):
            run.log({"x": step}, step=step)
        last = look_back(*arguments)
        run.log({"x": 5}, step=5)
        run.finish()
        return last

    monkeypatch.setattr(recent, "events", late)
    printed = cli("tail", "r", "-f", "-n", "2", "--type", "metrics")
    assert [line[-1] for line in printed.splitlines()] == ["3", "4", "5"]


def test_labels_are_changed(cli, run, store):
    for command in (
        "rename r name",
        "tag r a b",
        "tag r c b",
        "tag r a --remove",
        "edit r --group g",
    ):
        cli(*command.split())
    assert store.sql("select name, tags, run_group from runs").rows() == [("name", ["b", "c"], "g")]


def test_du_and_rm(cli, init, store):
    for run_id in "abc":
        with init(id=run_id) as run:
            run.register(state={"w": weights(0)})
            run.checkpoint(1)
    assert cli("du").endswith("Deduplication has saved 1.8 MB.\n")
    assert json.loads(cli("du", "--format", "json")) == store.du().to_dicts()
    cli("rm", "a", "c", "a")
    assert store.runs()["run_id"].to_list() == ["b"]


def test_csv_keeps_text_from_becoming_a_formula_and_loses_nothing_else(cli):
    texts = ["=1+1", " @x", "-a", "+b", "\tc", "-1e-3", "a\rb", 'a;=b,"c"\n', "\x1b[0m"]
    listed = ", ".join(f"'{text}'" for text in texts)
    printed = cli("sql", f'select unnest([{listed}]) as "=name", -1.5 as n', "--format", "csv")
    head, *rows = csv.reader(io.StringIO(printed, newline=""))
    assert head == ["'=name", "n"]
    assert rows == [["'" * (n < 5) + text, "-1.5"] for n, text in enumerate(texts)]


@pytest.mark.parametrize("form", ["table", "csv", "json"])
def test_no_format_sends_escape_codes_to_a_terminal(cli, init, monkeypatch, form):
    hostile = "\x1b[2J\x9b2J"
    init(name=hostile, config={hostile: [hostile]}).log({hostile: 1})
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    for command in (["ls"], ["show", "r"], ["best", hostile, "--metrics"]):
        printed = cli(*command, "--format", form)
        assert "2J" in printed
        assert not {"\x1b", "\x9b"} & set(printed)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("ls --config lr", "KEY=VALUE"),
        ("ls --sort val/ac", "did you mean 'val/acc'"),
        ("ls --columns val/acc:best", "no column"),
        ("ls --status done", "no status 'done'"),
        ("ls --limit -1", "--limit"),
        ("best val/ac", "did you mean 'val/acc'"),
        ("best val/acc --by lr --metrics", "not both"),
        ("diff a", "two different runs"),
        ("plot val/acc --x epochs", "did you mean 'epoch'"),
        ("plot val/acc x --tag odd", "no run 'x'"),
        ("tail a --type metric", "did you mean 'metrics'"),
        ("tag b od --remove", "did you mean 'odd'"),
        ("rename a", "Missing argument"),
        ("lss", "No such command"),
    ],
)
def test_an_error_is_one_line(cli, init, command, cause):
    init(id="a", config={"lr": 1}).log({"val/acc": 1, "epoch": 1})
    init(id="b", tags=["odd"])
    (line,) = cli(*command.split(), fails=True).splitlines()
    assert cause in line


@pytest.mark.slow
def test_run_ids_are_completed(init):
    init(id="first"), init(id="second")
    asked = {
        "_RUNSTORE_COMPLETE": "complete_bash",
        "COMP_WORDS": "runstore show f",
        "COMP_CWORD": "2",
    }
    command = [sys.executable, "-m", "runstore"]
    assert subprocess.check_output(command, env=os.environ | asked, text=True) == "first\n"


def test_help_loads_nothing_heavy():
    result = python(
        """
        import atexit, sys
        from runstore.cli import main
        heavy = {"duckdb", "polars", "pyarrow", "numpy", "PIL", "watchdog"}
        atexit.register(lambda: print(heavy & set(sys.modules)))
        main()
        """,
        "--help",
    )
    assert result.stdout.startswith("Usage: runstore")
    assert result.stdout.endswith("set()\n")


def test_best_puts_the_lowest_first_where_the_runs_minimize_the_key(cli, init):
    for run_id, objective, loss in (("a", "loss", 2), ("b", "loss", 1), ("c", None, 3)):
        with init(id=run_id, minimize=objective) as run:
            run.log({"loss": loss, "acc": loss})
    assert ids(cli("best", "loss")) == "bac"
    assert ids(cli("best", "loss", "--mode", "max")) == ids(cli("best", "acc")) == "cab"


def test_views_writes_a_file_for_plain_duckdb(cli, sweep, tmp_path):
    assert str(tmp_path / "out/views.sql") in cli("views", "out")
    bare = duckdb.connect()
    bare.execute((tmp_path / "out/views.sql").read_text())
    assert bare.sql("select max(max) from summary where key = 'val/acc'").fetchall() == [(0.9,)]


def test_gc_counts_off_its_runs_and_files(cli, init, monkeypatch):
    @contextlib.contextmanager
    def bar(doing, total, shown):
        steps = []
        yield steps.append
        if shown and total:
            counted[doing] = sum(steps), total

    for seed, run_id in enumerate("ab"):
        with init(id=run_id) as run:
            run.register(state={"w": weights(seed)})
            run.checkpoint(1)
    cli("rm", "a")
    counted = {}
    monkeypatch.setattr("runstore.progress.bar", bar)
    cli("gc")
    done, total = counted.pop("Removing")
    assert done == total >= 2
    assert counted == {"Looking for deleted runs": (2, 2), "Finding what runs need": (2, 2)}


def test_seeds_for_a_paper_have_a_column_for_each_key(cli, sweep):
    assert cli("seeds", "val/acc:max", "val/acc", "--by", "lr", "--format", "markdown") == (
        "| lr | val/acc:max | val/acc |\n"
        "| ---: | --- | --- |\n"
        "| 0.001 | 0.900 (n=1) | nan (n=1) |\n"
        "| 0.1 | 0.700 ± 0.141 (n=2) | 0.450 ± 0.071 (n=2) |\n"
    )
    assert cli("best", "val/acc", "--by", "lr", "--mode", "min", "--format", "latex") == (
        "\\begin{tabular}{rl}\n\\toprule\nlr & val/acc \\\\\n\\midrule\n"
        "0.1 & 0.350 $\\pm$ 0.212 (n=2) \\\\\n0.001 & 0.900 (n=1) \\\\\n"
        "\\bottomrule\n\\end{tabular}\n"
    )
    assert "did you mean 'val/acc'" in cli("seeds", "val/ac:max", "--by", "lr", fails=True)
    assert "give --by" in cli("seeds", "val/acc", fails=True)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1e-9, 3e-9], "2e-09 ± 1.41e-09"),
        ([1e12, 3e12], "2e+12 ± 1.41e+12"),
        ([1000, 3000], "2000 ± 1414"),
        ([1, 1 + 1e-12], "1.00000 ± 0.00000"),
        ([-1, 1], "0.0 ± 1.4"),
        ([0.5, 0.5], "0.500 ± 0.000"),
    ],
)
def test_a_result_has_the_digits_that_its_spread_calls_for(cli, init, values, expected):
    for number, value in enumerate(values):
        with init(id=f"r{number}") as run:
            run.log({"x": value}, step=1)
    assert f"| {expected} (n=2) |" in cli("seeds", "x", "--by", "project", "--format", "markdown")


def test_text_stays_text_in_a_paper(cli, root):
    text = r"[a](b) *c* _d_ `e` <b>&amp; ~~f~~ $g$ | \| \input{h} 5% #1 a^b --i"
    query = ["sql", 'select ? as "a|b_c"', "--params", json.dumps([text]), "--format"]
    tokens = MarkdownIt("gfm-like", {"linkify": False}).parse(cli(*query, "markdown"))
    cells = [(part.type, part.content) for token in tokens for part in token.children or ()]
    assert cells == [("text", "a|b_c"), ("text", text)]
    assert cli(*query, "latex").splitlines()[4] == (
        r"{[}a](b) {*}c{*} \_d\_ \textasciigrave{}e\textasciigrave{} \textless{}b\textgreater{}"
        r"\&amp; \textasciitilde{}\textasciitilde{}f\textasciitilde{}\textasciitilde{} \$g\$ "
        r"\textbar{} \textbackslash{}\textbar{} \textbackslash{}input\{h\} 5\% \#1 "
        r"a\textasciicircum{}b -{}-i \\"
    )


def test_params_that_are_not_json_values_are_refused(cli, root):
    assert "not JSON" in cli("sql", "select ?", "--params", "['a']", fails=True)
    assert "a list or a dict" in cli("sql", "select ?", "--params", "1", fails=True)
