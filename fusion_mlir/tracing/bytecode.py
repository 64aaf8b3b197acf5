"""What a trace reads from code objects: the uses of Python that no stand-in can intercept."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
import traceback
import types
from collections.abc import Iterator
from dis import Instruction
from typing import Any

import attrs

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_ASSIGNMENTS = [f"{a}_{b}" for a in ("STORE", "DELETE") for b in ("GLOBAL", "DEREF", "ATTR")]
# These read or delete a global without calling the dict's hooks.
_RAW_GLOBALS = ("LOAD_NAME", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS")
# Called on the class, as in `dict.get(table, key)`, these bypass a lazy copy's hooks.
_RAW_METHODS = {
    "dict": {*vars(dict)} - {"fromkeys"},
    "list": {*vars(list)},
    "object": {"__getstate__", "__reduce__", "__reduce_ex__", "__delattr__"},
}
_FORMATTERS = ("__format__", "__repr__", "__str__", "__mod__", "_text", "method")
_NO_OPERANDS = ("NOP", "KW_NAMES", "PRECALL", "EXTENDED_ARG")
_PUSHES = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "PUSH_NULL")
# These leave a value that holds their operands unchanged.
_JOINS = ("BUILD_STRING", "BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP")


@attrs.frozen
class CodeFeatures:
    """What a code object, or one nested in it, does."""

    attributes: frozenset[str] = frozenset()  # The names that it reads from objects.
    globals: frozenset[str] = frozenset()
    raw_globals: frozenset[str] = frozenset()
    compares_identity: bool = False
    handles_errors: bool = False
    reads_errors: bool = False  # Whether a handler may look at what it has caught.
    compares_equality: bool = False
    bypassed: frozenset[str] = frozenset()  # The built-in classes whose hooks it avoids.
    catches_errors: bool = False
    has_while: bool = False
    imports: frozenset[str] = frozenset()
    assigned: frozenset[str] = frozenset()  # The globals, cells and attributes that it sets.

    def __or__(self, other: CodeFeatures) -> CodeFeatures:
        pairs = zip(*(attrs.astuple(x, recurse=False) for x in (self, other)), strict=True)
        return CodeFeatures(*(mine | theirs for mine, theirs in pairs))


@functools.lru_cache(1024)
def instructions(code: types.CodeType) -> list[Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in _NO_OPERANDS]


@functools.lru_cache(1024)
def features(code: types.CodeType) -> CodeFeatures:
    listed = instructions(code)
    pairs = list(itertools.pairwise(listed))
    found = CodeFeatures(
        frozenset(each.argval for each in listed if each.opname in _ATTRIBUTE_LOADS),
        frozenset(each.argval for each in listed if each.opname == "LOAD_GLOBAL"),
        frozenset(each.argval for each in listed if each.opname in _RAW_GLOBALS),
        # `x is True` needs no help, nor does the check that Python 3.14 puts in `tuple(...)`.
        any(now.opname == "IS_OP" and "CONST" not in before.opname for before, now in pairs)
        or not {"deepcopy", "id", "is_", "is_not"}.isdisjoint(code.co_names),
        any(each.opname == "PUSH_EXC_INFO" for each in listed),
        _reads_errors(listed) or code.co_name == "__exit__",
        any(now.argval in ("==", "!=") and "CONST" not in before.opname for before, now in pairs),
        frozenset(
            before.argval
            for before, now in pairs
            if before.opname == "LOAD_GLOBAL" and now.opname in _ATTRIBUTE_LOADS
            if now.argval in _RAW_METHODS.get(before.argval, ())
        )
        | ({"object"} if "__getattribute__" in code.co_names else set()),
        assigned=frozenset(each.argval for each in listed if each.opname in _ASSIGNMENTS),
        imports=frozenset(each.argval for each in listed if each.opname == "IMPORT_NAME"),
        catches_errors=any(each.opname == "CHECK_EXC_MATCH" for each in listed),
        has_while=any(
            "JUMP_BACKWARD" in each.opname
            and "NO_INTERRUPT" not in each.opname
            and next(x for x in listed if x.offset >= each.argval).opname != "FOR_ITER"
            for each in listed
        ),
    )
    nested = (features(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return functools.reduce(CodeFeatures.__or__, nested, found)


def _reads_errors(listed: list[Instruction]) -> bool:
    """`except Kind as name` tests the class, jumps if it differs, and else stores the error."""
    steps = [each for each in listed if each.opname != "NOT_TAKEN"]
    for test, store in zip(steps, steps[2:], strict=False):
        if test.opname == "CHECK_EXC_MATCH" and store.opname != "POP_TOP":
            is_local = store.opname.startswith("STORE_FAST")
            if not is_local or any(_loads(each, _stored_name(store)) for each in listed):
                return True
    return False


def _stored_name(store: Instruction) -> str:
    name: str = store.argval if isinstance(store.argval, str) else store.argval[0]
    return name


def stack_level() -> int:
    """For `warnings.warn` in our caller: the level of the first frame that is not ours."""
    frames = traceback.walk_stack(sys._getframe(1))
    return 1 + sum(1 for _ in itertools.takewhile(lambda pair: is_ours(pair[0]), frames))


def is_traced(frame: types.FrameType) -> bool:
    """Whether the frame runs a copy of a function, whose globals are a lazy dict."""
    return type(frame.f_globals) is not dict


def is_ours(frame: types.FrameType) -> bool:
    return not is_traced(frame) and _module(frame).startswith("fusion_mlir.")


def _module(frame: types.FrameType) -> str:
    return str(dict.get(frame.f_globals, "__name__"))


def caller() -> types.FrameType:
    """The innermost frame that is not ours."""
    frame = sys._getframe(1)
    while is_ours(frame) and frame.f_back is not None:
        frame = frame.f_back
    return frame


def text_caller() -> types.FrameType | None:
    """The frame that is formatting a stand-in, or None if that is for a message of our own."""
    frame = sys._getframe(2)
    while frame.f_code.co_name in _FORMATTERS and is_ours(frame) and frame.f_back is not None:
        frame = frame.f_back
    return None if is_ours(frame) else frame


def asks_for_class() -> bool:
    """Whether the `__class__` being read is for the user's code or the standard library."""
    frame = sys._getframe(3)
    while _module(frame) in ("abc", "functools") and frame.f_back is not None:
        frame = frame.f_back
    return not (is_ours(frame) or _module(frame).startswith(("numpy", "scipy")))


def running(frame: types.FrameType) -> Instruction:
    """The instruction that the frame is in. Python 3.11 may make a call from its PRECALL."""
    listed: list[Instruction] = instructions(frame.f_code)
    if dis.opname[frame.f_code.co_code[frame.f_lasti]] == "PRECALL":
        return next(each for each in listed if each.offset > frame.f_lasti)
    return [each for each in listed if each.offset <= frame.f_lasti][-1]


def gives_text_unchanged(code: types.CodeType, at: Instruction, *, has_format: bool) -> bool:
    """Whether the result of `at` is the very text that it got from `__format__` or `__str__`."""
    if at.opname == "FORMAT_VALUE":
        return has_format or not int(at.arg or 0) & 4  # That bit says that it is padded afterwards.
    if at.opname.startswith("FORMAT_") or at.opname == "CONVERT_VALUE":
        return True
    return has_format or _calls(code, at, "str") or _calls(code, at, "repr")


def is_calling(frame: types.FrameType, name: str) -> bool:
    """Whether the frame gets the result of the function called `name` directly, not through C."""
    code, at = frame.f_code, running(frame)
    if name in ("__str__", "__repr__"):
        return gives_text_unchanged(code, at, has_format=False)
    return _calls(code, at, name)


def _calls(code: types.CodeType, at: Instruction, name: str) -> bool:
    """A call starts at the same place in the source as the name of its callee."""

    def start(each: Instruction) -> Any:
        return each.positions and (each.positions.lineno, each.positions.col_offset)

    loads = [
        x for x in instructions(code) if x.opname.startswith("LOAD_") and start(x) == start(at)
    ]
    return at.opname.startswith("CALL") and bool(loads) and loads[-1].argval == name


def consumers(code: types.CodeType, source: Instruction) -> Iterator[Instruction]:
    """The instructions that take the result of `source`, alone or joined to other values.

    It follows local variables, and stops at any instruction that it does not understand.
    """
    listed = instructions(code)
    pending, followed = [source], set()
    while pending:
        above = 0  # The number of values above it on the stack.
        target = 0  # Where a jump has led.
        for each in listed[listed.index(pending.pop()) + 1 :]:
            if each.offset < target:
                continue
            effect = _stack_effect(each)
            moves = each.opcode in dis.hasjrel or each.opname in ("SWAP", "COPY")
            if each.opname == "JUMP_FORWARD":
                target = each.argval
            elif each.opname.startswith(_PUSHES) or (above and above + effect > 0 and not moves):
                above += effect
            elif _joins(each):
                above = 0
            elif each.opname.startswith("STORE_FAST") and not above and _is_plain_store(each):
                name = _stored_name(each)
                loads = [] if name in followed else [x for x in listed if _loads(x, name)]
                followed.add(name)
                # An instruction may load two variables, of which only the second ends up on top.
                yield from (x for x in loads if isinstance(x.argval, tuple) and x.argval[1] != name)
                pending += loads
                break
            else:
                yield each
                break


def _joins(each: Instruction) -> bool:
    formats_plainly = each.opname in ("FORMAT_SIMPLE", "FORMAT_VALUE") and not each.arg
    adds = each.opname == "BINARY_OP" and each.argrepr in ("+", "+=")
    return each.opname in _JOINS or formats_plainly or adds


def _is_plain_store(each: Instruction) -> bool:
    return each.opname in ("STORE_FAST", "STORE_FAST_LOAD_FAST")


def _loads(each: Instruction, name: str) -> bool:
    names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
    return "LOAD_FAST" in each.opname and name in names


def _stack_effect(each: Instruction) -> int:
    effect = dis.stack_effect(each.opcode, each.arg, jump=False)
    if each.opname == "CALL" and "PRECALL" in dis.opmap:
        effect += dis.stack_effect(dis.opmap["PRECALL"], each.arg)
    return effect
