"""The options of one attempt at a trace, and the two ways in which an attempt is abandoned.

Neither is an Exception, and the trace learns of both even where a bare `except` catches them.
"""

from __future__ import annotations

import enum
from typing import Any, TypeAlias

import attrs

from fusion_mlir.errors import note_raised
from fusion_mlir.runtime.devices import Device


class Pinning(enum.IntEnum):
    """Which small ndarrays become constants, guarded by their contents."""

    NONE = 0
    CAPTURED = 1
    DRAWS = 2  # Random ones too, only to learn whether it is those that the function needs.


# A loop of up to this many steps, if that is fixed, is unrolled.
SHORT_LOOP = 8
SHORT_LIST = 128  # A list of this few numbers often holds settings, so its loop is unrolled.
# Beyond this many results, a trace would take minutes to compile.
MAX_TRACE_LENGTH = 25_000

Place: TypeAlias = tuple[str, int, int]  # Of a loop or a branch: its file, line and column.


@attrs.frozen
class Demotion:
    """A loop or a branch that failed as a region. Python runs it, or just its first step."""

    place: Place
    is_peeled: bool
    within: tuple[Place, ...]  # The regions around it at the time.
    cause: BaseException = attrs.field(eq=False)


@attrs.frozen
class TraceOptions:
    """The first attempt is the most general. One that fails gives way to a more specific one."""

    device: Device
    device_is_fixed: bool = True
    frozen: bool = False  # Whether captured values are constants, as in `record`.
    symbolic: bool = False  # Whether axes that have varied become symbolic.
    open_integers: bool = False  # Whether integers and lists of them that have varied do too.
    pinning: Pinning = Pinning.NONE
    eager: frozenset[str] = frozenset()  # Which of "dict", "list" and "object" are read whole.
    shares_floats: bool = False  # Whether one float object has one stand-in, for `is`.
    real_scalar_types: bool = False  # Whether `np.float32` is itself, for `dtype.type is ...`.
    constant_draws: bool = True  # Whether a generator with a literal seed gives constants.
    inspected_text: frozenset[Any] = frozenset()  # Formatting sites that cannot be deferred.
    compacted: frozenset[Any] = frozenset()  # The lines whose `x[mask]` gets its length at once.
    unfollowed: frozenset[Any] = frozenset()  # Library functions that `record` calls as they are.
    control: bool = False  # Whether functions are rewritten to capture their loops and branches.
    # The `while` loops that have proved long or traced, and the `for` loops that change their list.
    rolled: frozenset[Place] = frozenset()
    lazy: frozenset[Place] = frozenset()  # The generators whose items cannot be listed ahead.
    choices: bool = False  # Whether the data may choose None, a string or a list's item.
    demotions: tuple[Demotion, ...] = ()

    def demotion_of(self, place: Place) -> Demotion | None:
        return next((each for each in self.demotions if each.place == place), None)


class Restart(BaseException):
    """Starts the trace again with these options changed."""

    def __init__(self, **changes: Any) -> None:
        super().__init__()
        self.changes = changes
        note_raised(self)


class NotCompiled(BaseException):
    """The function is about to leave what a trace models, so it has to run as plain Python."""

    def __init__(self, cause: str, advice: str = "do that outside the function") -> None:
        super().__init__(f"{cause}; {advice}" if advice else cause)
        note_raised(self)


class TraceTooLong(NotCompiled):
    def __init__(self) -> None:
        super().__init__(f"it unrolls into more than {MAX_TRACE_LENGTH:,} operations", "")
