"""Judging a resume by the numbers that it logs again: identical, close, or different.

Rounding noise starts small and grows, since training amplifies it, until the curves are far apart.
A mistake in the resume shows at full size at once. So a difference is judged by how it starts.
"""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

Verdict = Literal["identical", "close", "differs", "unchecked"]

# The relative difference that counts as rounding, one step after the checkpoint. Kernels on an
# accelerator may sum in another order each time, and in half precision.
CPU_TOLERANCE, ACCELERATOR_TOLERANCE = 1e-5, 2e-3
_MAX_WIDENING = 30.0  # it widens with the square root of the steps since then, up to this factor
_GROWTH = 100.0  # noise grows by less than this from one logged value to the next
_LEAST_SCALE = 1e-3  # for values that are zero but for rounding

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_OF_THE_MACHINE = re.compile(
    r"""time|mem|flop|flos|speed|throughput|latenc|duration|elapsed|bandwidth|clock|alloc|reserved
    | \b( dt|eta|took|wall|wait(ing)?|date|now | (m|milli|micro|nano)?sec(ond)?s? | [mun]s(?!\ ssim)
        | minutes?|hours?|hrs?|days? | [fstwui]ps|qps|[mh]fu|hz|perf(ormance)?|prof(iler?)?|timing
        | [kmgt]i?\ ?b|v?ram|rss|vms|hbm|swap|disk|io | [cgtx]pus?|cuda|util(i[sz]ation)?|watts?
        | energy|emissions|sys(tem)?|host|pid|job|slurm|attempts?|restarts?|resumed?s? )\b
    | \b(per|toks?|tokens|samples|steps|it(er)?s?|im(g|age)?s?|batch(es)?|ex)\ s\b
    | \bper\ (min|h)\b | \bt\b""",
    re.VERBOSE,
)
_LEARNING_RATE = re.compile(r"\b(lrs?|learning rate)\b")


def is_of_the_machine(name: str) -> bool:
    """Whether a name stands for a time, a speed, memory or the like, which no resume repeats."""
    return bool(_OF_THE_MACHINE.search(_words(name)))


class Difference(NamedTuple):
    """A number as it was logged before a resume, and after it."""

    step: int
    key: str
    before: float
    after: float


class Comparison:
    """Compares the log() calls after one resume with those that went on from its checkpoint."""

    def __init__(
        self, step: int, before: Iterable[tuple[int, str, float]], accelerated: bool
    ) -> None:
        """`before` has the step, key and value of each number, in the order logged."""
        self._step = step
        self._tolerance = ACCELERATOR_TOLERANCE if accelerated else CPU_TOLERANCE
        self._expected: dict[tuple[int, str], list[float]] = {}  # the next is last
        self._scales: dict[str, float] = {}  # by key: its first finite value's size
        for at, key, value in reversed(list(before)):
            self._expected.setdefault((at, key), []).append(value)
            if math.isfinite(value):
                self._scales[key] = abs(value)
        self.top_step = max((at for at, _ in self._expected), default=step)
        self._calls_left = 2 * len(self._expected) + 100  # some keys are never logged again
        self._of_first_step = [(at, key) for at, key in self._expected if at == step]
        self._seen: set[str] = set()
        self._noisy: set[str] = set()
        self._noise = 0.0  # the widest gap that was put down to rounding
        self.verdict: Verdict = "unchecked"
        self.compared = 0
        self.difference: Difference | None = None  # the first, or the first that is not rounding

    @property
    def is_done(self) -> bool:
        """Whether later calls cannot change the outcome."""
        return self.verdict == "differs" or not self._expected or self._calls_left <= 0

    def add(self, step: int, numbers: Mapping[str, float]) -> None:
        """Compare the numbers of one call. A key's repeats at one step pair up in order."""
        if self.is_done:
            return
        self._calls_left -= 1
        while step > self._step and self._of_first_step:  # a right loop does not log those again
            self._expected.pop(self._of_first_step.pop(), None)
        paired, gaps = set(), {}
        for key in sorted(numbers):
            if values := self._expected.get((step, key)):
                before, after = values.pop(), float(numbers[key])
                if not values:
                    del self._expected[step, key]
                paired.add(key)
                if before != after and not (math.isnan(before) and math.isnan(after)):
                    gaps[Difference(step, key, before, after)] = self._gap(key, before, after)
        if paired and self.verdict == "unchecked":
            self.verdict = "identical"
        if gaps:
            self._judge(step, gaps)
        self.compared += len(paired)
        self._seen |= paired

    def _judge(self, step: int, gaps: dict[Difference, float]) -> None:
        since = step - self._step if step >= self._step else math.inf  # or it is on another axis
        tolerance = self._tolerance * min(math.sqrt(max(since, 1)), _MAX_WIDENING)
        # Noise can flip an accuracy by a whole sample. So the smallest gap decides, and once there
        # is noise, only the keys that have shown it count. A schedule does not depend on noise.
        telling = [d for d in gaps if d.key in self._noisy or not self._noisy]
        limit = max(tolerance, _GROWTH * self._noise)
        wrong = telling if all(gaps[d] > limit for d in telling) else []
        rates = [d for d in gaps if d.key not in self._seen and _is_learning_rate(d.key)]
        if wrong := [d for d in rates if gaps[d] > tolerance] or wrong:
            self.verdict, self.difference = "differs", wrong[0]
        else:
            self.verdict, self.difference = "close", self.difference or next(iter(gaps))
            self._noisy.update(d.key for d in gaps)
            self._noise = max(self._noise, *gaps.values())

    def _gap(self, key: str, before: float, after: float) -> float:
        """Return the size of a difference, relative to that of the key's values."""
        if not (math.isfinite(before) and math.isfinite(after)):
            return math.inf
        usual = 0.0 if _is_learning_rate(key) else max(self._scales[key], _LEAST_SCALE)
        return abs(before - after) / max(abs(before), abs(after), usual)


def _is_learning_rate(key: str) -> bool:
    return bool(_LEARNING_RATE.search(_words(key)))


def _words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()
