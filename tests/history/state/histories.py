"""Random control events of several ranks, and all that is worked out from them."""

from itertools import pairwise

from runstore import events
from runstore.events import Objective, Position
from runstore.history.format.commit import Entry
from runstore.storage.run_files import Log

PROCESS = events.Process("host", "scope", 1, 1)


class History:
    """Ranks that mostly save together, and now and then lag, restart, go back or are fenced."""

    def __init__(self, draw, disorder=None):
        self.draw, self.ranks = draw, draw.choice([1, 2, 3])
        self.disorder = draw.choice([0.02, 0.2]) if disorder is None else disorder
        self.entries, self.logs, self.current = [], {}, {}  # `logs` has each one's next seq
        self.calls = [[] for _ in range(self.ranks)]  # the saves that each rank has yet to make
        self.leaders, self.step, self.time, self.given = [], 0, 100, 0
        self.all_ranks = draw.random() < 0.6
        for rank in range(self.ranks):
            self.start(rank)

    def go_on(self):
        """Make a few events, and return all that were not returned before."""
        for _ in range(self.draw.randint(1, 4)):
            if self.is_odd():
                odd = [self.restart, self.go_back, self.void, self.edit, self.wake, self.skip]
                self.draw.choice(odd)(self.draw.randrange(self.ranks))
            else:
                self.draw.choice([self.plan, self.save, self.save, self.drop, self.update])()
        new, self.given = self.entries[self.given :], len(self.entries)
        return new

    def is_odd(self):
        return self.draw.random() < self.disorder

    def write(self, log, kind, *fields, **named):
        self.time += -5 if self.is_odd() else 1
        seq = self.logs.get(log, 0)
        self.entries.append(Entry(*log, seq, events.encode(kind(self.time, *fields, **named))))
        self.logs[log] = seq + self.draw.randint(1, 2)
        return Position(log.attempt, seq)

    def start(self, rank, **named):
        log = Log(rank, 1 + sum(each.rank == rank for each in self.logs))
        self.write(log, events.Started, "r", "p", "token", PROCESS, **named)
        self.write(log, events.Configured, self.config(), initial=True)
        if self.draw.random() < 0.3:
            self.write(log, events.Described, objective=Objective(self.draw.choice("xy"), "min"))
        if not named.get("attached"):
            self.current[rank] = log
        return log

    def restart(self, rank):
        for each in range(self.ranks) if self.draw.random() < 0.6 else [rank]:
            old, fences = self.current[each], None
            if self.draw.random() < 0.5:
                self.write(old, events.Ended, "finished")
            else:
                fences = Position(old.attempt, max(self.logs[old] - self.draw.randint(0, 12), 1))
            self.start(each, fences=fences)

    def go_back(self, rank):
        self.step -= self.draw.randint(0, 3)
        for each in range(self.ranks) if self.draw.random() < 0.7 else [rank]:
            self.write(self.current[each], events.Rewound, self.step)

    def void(self, rank):
        self.write(self.current[rank], events.Dropped, tuple(self.leaders[-1:]), void=True)

    def edit(self, rank):
        log = self.start(rank, attached=True)
        self.update(log)
        self.write(log, events.Corrected, keys={"x": "z"})

    def wake(self, rank):
        log = self.draw.choice([log for log in self.logs if log.rank == rank])
        self.update(log)
        self.write(log, events.Checkpointed, self.step, 0, "0" * 64, 1)

    def skip(self, rank):
        del self.calls[rank][:1]

    def plan(self):
        self.step += self.draw.randint(-2, 0) if self.is_odd() else 1
        name = self.draw.choice([None] * 6 + ["a", "b"])
        ranks = self.ranks if self.all_ranks != self.is_odd() else 1
        for calls in self.calls:
            calls.append((self.step, name, ranks))

    def save(self):
        for rank, calls in enumerate(self.calls):
            if calls and self.draw.random() < 0.8:
                (step, name, ranks), log = calls.pop(0), self.current[rank]
                seen = [self.current[r].attempt for r in range(1 if rank else self.ranks)]
                score, nearby = (self.draw.choice([None, self.draw.random()]) for _ in range(2))
                fields = step, self.logs[log], f"{len(self.entries):064x}", 1, name, score, nearby
                at = self.write(log, events.Checkpointed, *fields, ranks, tuple(seen))
                self.leaders += [at] * (rank == 0)

    def drop(self):
        if older := self.leaders[-8:-1]:
            self.write(self.current[0], events.Dropped, tuple(self.draw.choices(older, k=2)))

    def update(self, log=None):
        log, value = log or self.draw.choice([*self.current.values()]), str(len(self.entries))
        for _ in range(self.draw.randint(1, 3)):
            self.write(log, events.Configured, self.config())
        labels = self.draw.sample(["name", "notes"], self.draw.randint(1, 2))
        self.write(log, events.Described, **dict.fromkeys(labels, value))
        self.write(log, events.Saved, self.draw.choice("fg"), len(self.entries), ())

    def config(self):
        key, value = self.draw.choice("ab"), self.draw.randrange(3)
        is_nested = (key == "b") != self.is_odd()
        return {key: {self.draw.choice("pq"): value} if is_nested else value}


def answers(metadata, assembly):
    """Return what readers ask for, in a form that can be compared."""

    def placed(shards):
        return [(shard.rank, shard.at) for shard in shards]

    def facts(saved):
        return placed(saved.shards.values()), saved.name, saved.score, saved.dropped

    labels = metadata.name, metadata.notes, metadata.objective, metadata.after_labels(0)
    marks = [saved.leader.mark for saved in assembly.whole]
    return {
        "labels": (labels, metadata.objectives),
        "config": events.to_json([metadata.config, metadata.given]),
        "files": metadata.files,
        "attempts": [
            (a.fence, a.ended, events.to_json(a.config)) for a in metadata.attempts.values()
        ],
        "whole": list(map(facts, assembly.whole)),
        "loadable": list(map(facts, assembly.loadable)),
        "pending": [placed(shards.values()) for shards in assembly.pending.values()],
        "needed": sorted(placed(assembly.needed)),
        "marks": [
            assembly.has_mark_between(*pair, nearby=nearby)
            for pair in pairwise(marks)
            for nearby in (False, True)
        ],
    }
