"""Which generation of a run counts, after overwriting, deleting and undeleting.

A generation is hidden, never changed, until `gc` purges it. Each decision is a numbered file that
is created exclusively, so of an undelete and a purge that race, exactly one happens.
"""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from runstore import events
from runstore.history.format import commit as commits
from runstore.storage import fs, run_files
from runstore.storage.log import frames
from runstore.storage.run_files import Contents


class GenerationPointer(msgspec.Struct, frozen=True):
    """The latest decision about a run's generations. A generation above `top` overrides it.

    `forgotten` has the next seq of each purged log, by its token: how a copy in another store is
    known to hold nothing more than what was purged here.
    """

    time: int = 0
    generation: int = 0  # the one that counts, unless it is deleted
    deleted: bool = False
    top: int = 0  # the highest that there had been
    purged: tuple[int, ...] = ()
    forgotten: dict[str, int] = {}

    def encoded(self, number: int) -> bytes:
        """Return the content of its file, which has this number."""
        return frames.frame_twice(0, number, msgspec.msgpack.encode(self))


@dataclass(frozen=True)
class Generations:
    """A run's folder and its latest generation pointer, at one moment."""

    contents: Contents
    pointer: GenerationPointer

    @classmethod
    def of(cls, folder: Path) -> "Generations":
        """List a run's folder, and read its latest pointer."""
        while True:
            contents = Contents.of(folder)
            if not (pointers := contents.pointers):
                return cls(contents, GenerationPointer())
            path = run_files.pointer(folder, pointers[-1])
            try:
                return cls(contents, commits.read_twice(path, GenerationPointer))
            except FileNotFoundError:
                if Contents.of(folder).pointers == pointers:  # else a later one has replaced it
                    raise

    @property
    def top(self) -> int:
        """The highest generation that there has ever been."""
        return max([self.pointer.top, *self.contents.generations])

    @property
    def current(self) -> int:
        """The generation that counts, or 0 if there is none."""
        if (top := self.top) > self.pointer.top:
            return top
        return 0 if self.pointer.deleted else self.pointer.generation

    @property
    def listing(self) -> run_files.Listing:
        """The files of the generation that counts."""
        return self.contents.listing(self.current)

    @property
    def hidden(self) -> list[int]:
        """The generations that `undelete` can bring back, ascending."""
        gone = (self.current, *self.pointer.purged)
        return [generation for generation in self.contents.generations if generation not in gone]

    @property
    def decided(self) -> tuple[int, int]:
        """When the current generation was chosen, in a form that compares between stores."""
        return self.top, self.pointer.time if self.top == self.pointer.top else 0

    def next_pointer(
        self,
        generation: int,
        *,
        deleted: bool,
        purge: tuple[int, ...] = (),
        forget: dict[str, int] | None = None,
    ) -> GenerationPointer:
        """Make the pointer for a decision that follows the one in force."""
        time = self.decided[1] if purge else events.now()  # a purge leaves what counts alone
        purged = tuple(sorted({*self.pointer.purged, *purge}))
        forgotten = self.pointer.forgotten | (forget or {})
        return GenerationPointer(time, generation, deleted, self.top, purged, forgotten)

    def decide(
        self,
        generation: int,
        *,
        deleted: bool,
        purge: tuple[int, ...] = (),
        forget: dict[str, int] | None = None,
    ) -> bool:
        """Publish the next generation pointer. Returns False if another decision came first."""
        pointer = self.next_pointer(generation, deleted=deleted, purge=purge, forget=forget)
        folder, earlier = self.contents.folder, self.contents.pointers
        number = max(earlier, default=0) + 1
        outcome = fs.publish_and_confirm(
            run_files.pointer(folder, number),
            [pointer.encoded(number)],
            lambda: Contents.of(folder).pointers[-1] == number,
        )
        if outcome is not fs.Outcome.WON:
            return False
        for old in earlier:
            fs.discard(run_files.pointer(folder, old))
        return True
