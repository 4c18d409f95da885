"""What capture has learned about a function: the one thing that outlives an attempt.

Capture runs the function on tracers, and starts from the most hopeful guesses: every loop stays a
loop, every Python scalar is a run-time value, and every list is followed as a plain list. When a
guess proves wrong, capture records a decision and starts again. Take

    def f(x, n):
        parts = []
        for i in range(len(x) // 2):
            parts.append(x[i] * x[-i])
        return np.zeros(n) + sum(parts)

Attempt 1 finds that the loop changes the length of `parts`, and decides that the list made on that
line is a dynamic list of floats. Attempt 2 gets as far as `np.zeros(n)`, and decides to compile
`n` as a constant. Attempt 3 decides nothing, so its graph is the result.

The store is monotone: each decision moves up a small lattice, and never down.

    a flag, a scalar, a class or a function     undecided < decided
    a branch or loop, for one need              compiled < run by Python < that need is unmet
    the containers made at one site             undecided < DYNAMIC < POOLED < PLAIN < TABLE
    the items of a dynamic list                 the join of all the items seen

Only `restart_if_changed` starts a new attempt, so each follows a step upward. That alone does not
bound the attempts, since unrolling makes new sites. So there is also a budget, which counts
operations and not seconds, and gives the same answer on every machine.

To watch the decisions, set the logger `numfuse.frontend.decisions` to the level DEBUG.
"""

from __future__ import annotations

import collections
import enum
import logging
import sys
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numfuse.errors import CaptureError
from numfuse.frontend.origins import user_location
from numfuse.ir.location import Location

BUDGET = 2_000_000  # Operations captured, over all the attempts at one call.
_BUDGET_WITH_BREAKS, _LEAST_BUDGET = 24_000, 6000  # Where Python may run the call instead.
_SMALL_CAPTURE = 1000
_MOST_STEPS, _FEWEST_STEPS = 240_000, 15_000  # Of capture's own: see `budget`.
_ATTEMPT_COST = 200  # What an attempt counts for, besides its operations.
_MOST_REPEATS = 10  # Attempts in a row that decide the same thing on the same line.
_logger = logging.getLogger(__name__)


class Restart(BaseException):
    """Unwinds an attempt. It is no `Exception`, so the user's handlers let it pass."""


class Topic(enum.Enum):
    """What a decision says of its subjects. The last six have none, and hold for the call."""

    STATIC = "Python runs this branch or loop while capturing"
    UNMET = "running branches and loops while capturing is no help"
    SPECIALISED = "this scalar is compiled as a constant"
    VARYING = "this scalar changes from call to call"
    USED_TEXT = "this string may select code"
    RUN_TIME_TEXT = "this string is a run-time value"
    READ_WHOLE = "this container, or every one, is read whole from the start"
    REPRESENTATION = "this container is represented as {0.form.name}"
    UNCOPIED = "older containers of this class stay themselves at a join"
    UNCAPTURED = "the source of this library function is not followed"
    RECURSIVE = "this function's calls of itself are real calls"
    PEELED = "the outermost call of this recursive function is inlined"
    INLINED = "this recursive function can only be inlined"
    KEEPS_VIEWS = "views on older arrays stay views at a join"
    TRACKS_ADDRESSES = "copies of arrays know the addresses of their originals"
    SETS_PRINT_OPTIONS = "text is made where it is reached"
    LISTS_TEXTS = "each text that branches can build is followed apart"
    KEEPS_OPAQUE = "only Python reads the attributes of opaque objects"
    MISS = "the whole call runs in Python"


class Decision(NamedTuple):
    topic: Topic
    subjects: Collection[Hashable] = (None,)
    need: CaptureError | None = None  # What forced it: the refusal, if there were no way out.
    answer: Any = None  # What to remember of each subject, if more than the need.


class LogEntry(NamedTuple):
    attempt: int
    where: Location | None
    what: str
    why: str


@dataclass
class SharedBudget:
    """Of a function and all its regions. Each large capture that comes to nothing leaves less."""

    wasted: int = 0
    steps: int = _MOST_STEPS  # For each capture.
    # The host calls for which such a capture was turned down. Later ones stop there at once.
    dear_calls: dict[tuple[str, Location | None], CaptureError] = field(default_factory=dict)

    def for_capture(self) -> int:
        return max(_BUDGET_WITH_BREAKS - 2 * self.wasted, _LEAST_BUDGET)

    def waste(self, decisions: Decisions) -> None:
        if decisions.steps_left < 0:
            self.steps = max(self.steps // 4, _FEWEST_STEPS)
        if decisions.work > _SMALL_CAPTURE:
            self.wasted += decisions.work
            self.dear_calls |= decisions.dear_calls


@dataclass
class Decisions:
    """The store for one call. `decisions[topic]` maps each decided subject to its answer."""

    strict: bool = False
    may_break: bool = False  # Whether a refusal leaves the call to Python.
    is_rehearsal: bool = False  # Whether the graph will never run: see `python.rehearsal`.
    # Whether a dict or a set may be a hash table, and a long string a table of its letters.
    allows_tables: bool = True
    has_tables: bool = False
    allows_texts: bool = True  # Whether a string may be a run-time value: see `values.texts`.
    has_texts: bool = False
    walks_text: bool = False  # Whether one of the user's loops works on run-time text.
    allows_pools: bool = True  # Whether a list or an object may be held by reference.
    has_pools: bool = False
    # What to decide instead, if a need that made a site static turns out to be unmet.
    fallbacks: dict[CaptureError, Decision] = field(default_factory=dict)
    for_inlining: list[CaptureError] = field(default_factory=list)  # Needs that real calls lack.
    log: list[LogEntry] = field(default_factory=list)
    needs: set[CaptureError] = field(default_factory=set)  # All that have forced a decision.
    attempts: int = 0
    work: int = 0
    steps_left: int = _MOST_STEPS
    dear_calls: dict[tuple[str, Location | None], CaptureError] = field(default_factory=dict)
    budget: int = _BUDGET_WITH_BREAKS  # Of work, if it `may_break`.

    def __post_init__(self) -> None:
        self._answers: dict[Topic, dict[Any, Any]] = collections.defaultdict(dict)
        self.representations = self[Topic.REPRESENTATION]  # By site: see `values.representations`.

    def __getitem__(self, topic: Topic) -> dict[Any, Any]:
        return self._answers[topic]

    def static_need(self, site: Hashable) -> CaptureError | None:
        """Why Python has to run this branch or loop itself, if it does."""
        need = self[Topic.STATIC].get(site)
        return None if need in self[Topic.UNMET] else need

    def tries_table(self) -> bool:
        self.has_tables = self.allows_tables
        return self.has_tables

    def decide(self, decision: Decision) -> None:
        """Record this, where it is a step upward. The attempt may go on, to gather more."""
        topic, subjects, need, answer = decision
        self.needs.update(filter(None, (need, getattr(answer, "need", None))))
        if rising := [subject for subject in subjects if self._rises(topic, subject, answer)]:
            self[topic].update(dict.fromkeys(rising, answer or need))
            self.note(topic.value.format(answer), need)

    def _rises(self, topic: Topic, subject: Hashable, answer: Any) -> bool:
        if topic is Topic.STATIC:
            return not self.static_need(subject)
        if topic is Topic.REPRESENTATION and (old := self[topic].get(subject)):
            return bool(answer.replaces(old))
        return subject not in self[topic]

    def note(self, what: str, need: CaptureError | None = None) -> None:
        """Log a step upward, which makes the graph of this attempt useless."""
        where = (need and need.where) or user_location()
        self.log.append(LogEntry(self.attempts, where, what, need.message if need else ""))
        _logger.debug("attempt %d, %s: %s. %s", *self.log[-1])

    @property
    def has_changed(self) -> bool:
        return bool(self.log) and self.log[-1].attempt == self.attempts

    def restart_if_changed(self) -> None:
        if self.has_changed:
            raise Restart

    def forget_pools(self) -> None:
        """Any answer so far may rest on a pool. It happens once at most."""
        self.has_pools = self.allows_pools = False
        self.fallbacks.clear()
        for answers in self._answers.values():
            answers.clear()

    def require(self, topic: Topic, *subjects: Hashable, need: CaptureError | None = None) -> None:
        """Decide this, and restart unless it was known already."""
        self.decide(Decision(topic, subjects or (None,), need))
        self.restart_if_changed()

    def make_static(self, site: Hashable, need: CaptureError) -> CaptureError:
        """Restart with `site` run by Python, or else with a fallback, or else return `need`."""
        if site is not None:
            self.require(Topic.STATIC, site, need=need)
        if need in self.fallbacks:
            self.decide(self.fallbacks.pop(need))
            self.require(Topic.UNMET, need, need=need)
        return need

    @property
    def is_spent(self) -> bool:
        return self.work > (self.budget if self.may_break else BUDGET)

    @property
    def follows_waste(self) -> bool:
        """Whether a large capture of this function has come to nothing already."""
        return self.budget < _BUDGET_WITH_BREAKS

    def let_go_of_frames(self) -> None:
        """Needs outlive the capture, and their tracebacks lead to all the callers' variables."""
        inherited = {one.need for one in self.representations.values()}
        for need in (self.needs | inherited) - {sys.exception(), None}:
            need.__traceback__ = need.__context__ = need.__cause__ = None

    def _is_stuck(self) -> bool:
        """Whether one line keeps costing an attempt for each item of some container."""
        is_suspect = self.representations or self.follows_waste
        if not (self.may_break and is_suspect and self.attempts > _MOST_REPEATS):
            return False
        recent = (entry for entry in self.log if entry[0] > self.attempts - _MOST_REPEATS)
        return self.work > self.budget // 8 and len({entry[1:3] for entry in recent}) == 1

    def begin_attempt(self) -> None:
        if self.is_spent or self._is_stuck():
            _, where, what, why = self.log[-1]
            message = f"capture gave up after {self.attempts:,} attempts, each of which found"
            raise CaptureError(
                f"{message} something more to change. The last was that {what}. {why}".strip(),
                where,
                "compile smaller parts of the function, or keep the data in arrays",
            )
        self.attempts, self.work = self.attempts + 1, self.work + _ATTEMPT_COST
