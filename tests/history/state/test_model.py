"""Real processes, really killed, against a record-by-record model of the six rules."""

import itertools
import random
import shutil
import tempfile
from dataclasses import dataclass
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import runstore
from runstore.history.maintenance import tiers
from runstore.history.state.reader import RunReader
from tests.support import Remote

KEYS = ["a", "b"]
STEPS = range(4)
ACTS = [
    "checkpoint",
    "die_and_restore",
    "die",
    "restore",
    "rewind",
    "compact",
    "finish",
    "checkpoint",
]


@dataclass(eq=False)
class Record:
    key: str
    step: int
    value: object
    attempt: int
    live: bool = True
    replaceable: bool = False


@dataclass
class Saved:
    step: int
    state: int
    replaceable_then: dict  # for each record that came before the call
    may_score_nearby: bool


class Model:
    def __init__(self):
        self.records, self.checkpoints, self.attempt = [], {}, 0

    @property
    def live(self):
        return [record for record in self.records if record.live]

    def start(self):
        self.attempt += 1
        self.own_records_from = len(self.records)
        for record in self.live:
            record.replaceable = True

    def log(self, key, step, value, attempt):
        for record in self.live:
            if record.replaceable and (record.key, record.step) == (key, step):
                record.live = False
        self.records.append(Record(key, step, value, attempt))

    def checkpoint(self, step, state):
        nearby = any(r.key == "a" and r.step != step for r in self.records[-2:])
        then = {record: record.replaceable for record in self.records}
        self.checkpoints[step] = Saved(step, state, then, nearby)

    def restore(self, step):
        if not self.checkpoints:
            for record in self.records[: self.own_records_from]:
                record.live = False
            return None
        saved = self.checkpoints[max(self.checkpoints) if step is None else step]
        for record in self.live:
            if record in saved.replaceable_then:
                record.replaceable = saved.replaceable_then[record]
            elif record.step > saved.step:
                record.live = False
            else:
                record.replaceable = True
        self.checkpoints = {s: c for s, c in self.checkpoints.items() if s <= saved.step}
        return saved

    def rewind(self, step, keys):
        for record in self.live:
            if keys is None or record.key in keys:
                record.live, record.replaceable = record.step <= step, True
        if keys is None:
            self.checkpoints = {s: c for s, c in self.checkpoints.items() if s <= step}

    def next_step(self):
        return max((record.step for record in self.live), default=-1) + 1

    def last(self, key):
        return next((r.value for r in reversed(self.live) if r.key == key), None)

    def summary(self):
        rows = []
        for key in KEYS:
            if own := [r for r in self.live if r.key == key and isinstance(r.value, float)]:
                low, high = (pick(own, key=lambda r: r.value) for pick in (min, max))
                ends = [(r.value, r.step) for r in (own[-1], low, high)]
                rows.append((key, *ends[0], *ends[1], *ends[2], len(own)))
        return rows

    def scores(self):
        """The scores that are certain. A value that counted its way up to the step may be none."""
        own = [r for r in self.live if r.key == "a" and isinstance(r.value, float)]
        values = {r.step: r.value for r in own}

        def counted_up(saved):
            later = [r.step for r in own if r not in saved.replaceable_then]
            return any(a < b == saved.step for a, b in itertools.combinations(later, 2))

        return {
            step: values.get(step)
            for step, saved in self.checkpoints.items()
            if not (saved.may_score_nearby or counted_up(saved))
        }


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.mkdtemp()
        self.store = runstore.open(self.folder)  # kept throughout, so its caches are tested too
        self.reader = RunReader(self.store.path, "r")
        self.model, self.process, self.count = Model(), None, 0

    def fresh_number(self):
        self.count += 1
        return float(self.count * 37 % 1009)  # distinct, and not in order

    @initialize(seed=st.integers())
    def begin(self, seed):
        # Uniform draws: Hypothesis's own lean to the simplest, and then steps seldom collide.
        self.random = random.Random(seed)
        self.open()

    @rule(act=st.sampled_from(ACTS), salt=st.integers())
    def log_and_act(self, act, salt):
        """One rule, because Hypothesis leaves a random set of rules out of each example."""
        self.random.seed(self.random.random() + salt % 2**32)
        for _ in range(self.random.randrange(4)):
            self.log()
        getattr(self, act)()

    @invariant()
    def the_live_records_are_the_models(self):
        records = self.reader.read().records
        found = [
            (rows.keys[key], step, attempt)
            for table in ("metrics", "values")
            for rows in records.live(table)
            for key, step, attempt in zip(rows.key, rows.step, rows.attempt, strict=True)
        ]
        assert sorted(found) == sorted((r.key, r.step, r.attempt) for r in self.model.live)
        if self.random.random() < 0.5:  # not always, so that it is also asked with cold caches
            self.check_last()

    def open(self):
        self.process = Remote().init(store=self.folder, id="r", maximize="a")
        self.process("state = {'n': 0}; run.register(state=state)")
        self.model.start()

    def log(self):
        draw = self.random
        values = {key: self.fresh_number() for key in draw.choice([["a"], ["b"], KEYS])}
        if draw.random() < 0.15:  # text is a record too, and lives in another table
            values[min(values)] = str(values[min(values)])
        step = draw.choice([None, *STEPS, *STEPS])
        self.process("run.log(values, step)", values=values, step=step)
        step = self.model.next_step() if step is None else step
        for key, value in values.items():
            self.model.log(key, step, value, self.model.attempt)

    def die(self):
        self.process.kill()
        assert self.store.run("r").status == "crashed"
        if self.random.random() < 0.3:
            self.store.compact()
        self.open()

    def die_and_restore(self):
        self.die()
        self.restore()

    def finish(self):
        self.process("run.finish()")
        self.process.kill()
        self.open()

    def checkpoint(self):
        step, state = self.random.choice(STEPS), self.fresh_number()
        self.process("state['n'] = n; run.checkpoint(step)", n=state, step=step)
        self.model.checkpoint(step, state)

    def restore(self):
        step = self.random.choice([None, None, *self.model.checkpoints])
        restored = self.process("run.restore(rewind_to=step), state['n']", step=step)
        if saved := self.model.restore(step):
            assert restored == (saved.step, saved.state)
        else:
            assert restored[0] == 0

    def rewind(self):
        step, keys = self.random.choice(STEPS), self.random.choice([None, ["a"], ["b"]])
        self.process("run.rewind(step, keys)", step=step, keys=keys)
        self.model.rewind(step, keys)

    def compact(self):
        self.check_sql()
        keep_apart = {"metrics": 1, "values": 1} if self.random.random() < 0.5 else {}
        with mock.patch.dict(tiers.SMALL_ROWS, keep_apart):
            self.store.compact()
        self.check_sql()

    def check_last(self):
        found = self.process("[run.last(key) for key in keys]", keys=KEYS)
        assert found == [self.model.last(key) for key in KEYS]

    def check_sql(self):
        model, sql = self.model, self.store.sql
        for view, column, kind in (("metrics", "value", float), ("texts", "text", str)):
            found = sql(
                f"select key, step, {column}, attempt from {view} order by attempt, seq, key"
            )
            own = [r for r in model.live if isinstance(r.value, kind)]
            assert found.rows() == [(r.key, r.step, r.value, r.attempt) for r in own]
        summary = sql("select * exclude (run_id, rank) from summary order by key")
        assert summary.rows() == model.summary()
        scores = dict(sql("select step, score from checkpoints").rows())
        assert scores.keys() == model.checkpoints.keys()
        assert scores.items() >= model.scores().items()
        whole = sql("""
            select sum(if(type = 'text', 1, len(json_keys(payload -> 'values'))))
            from events where type in ('metrics', 'text')
        """)
        assert (whole.item() or 0) == len(model.records)
        assert sql("select attempts, coalesce(step, -1) + 1 from runs").row(0) == (
            model.attempt,
            model.next_step(),
        )

    def teardown(self):
        try:
            if self.process:
                self.check_last()
                self.compact()
                self.check_last()
        finally:
            if self.process:
                self.process.kill()
            shutil.rmtree(self.folder)


TestHistory = pytest.mark.slow(History.TestCase)
TestHistory.settings = settings(stateful_step_count=30, max_examples=settings().max_examples // 3)
