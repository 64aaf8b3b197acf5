"""The classes, functions and enum members that stand for themselves, and so must not be changed."""

from __future__ import annotations

import enum
import types
from typing import Any

from fusion_mlir.tracing.attempts import NotCompiled
from fusion_mlir.tracing.bytecode import CodeFeatures
from fusion_mlir.tracing.host import HostProgram

_PROBING = frozenset(("dir", "getattr", "hasattr", "vars"))


class Unchanging:
    def __init__(self) -> None:
        self._before: dict[int, tuple[Any, dict[str, Any]]] = {}

    def watch(self, real: Any) -> None:
        """Any member of an enum leads to all the others."""
        kind = type(real) if isinstance(real, enum.Enum) else real
        members = [real, *kind.__members__.values()] if isinstance(kind, enum.EnumType) else []
        if isinstance(kind, type | types.FunctionType) and id(real) not in self._before:
            for each in (kind, *members):
                self._before.setdefault(id(each), (each, _attributes(each)))

    def guard(self, program: HostProgram, features: CodeFeatures) -> None:
        """A function that asks whether an enum has an attribute has to see a new one."""
        if (
            features.catches_errors
            or _PROBING & features.globals
            or "__dict__" in features.attributes
        ):
            for real, _ in self._before.values():
                if isinstance(real, enum.Enum | enum.EnumType):
                    same = f"len({program.constant(vars(real))}) == {len(vars(real))}"
                    program.guard(same, f"{real} has other attributes")

    def restore(self) -> None:
        """Takes back what the function has set, and then ends the trace."""
        changed = []
        for real, before in self._before.values():
            now = _attributes(real)
            for name in now.keys() | before.keys():
                if name not in before:
                    delattr(real, name)
                elif name not in now or now[name] is not before[name]:
                    setattr(real, name, before[name])
                else:
                    continue
                changed.append(f"{getattr(real, '__name__', real)}.{name}")
        if changed:
            raise NotCompiled(f"it sets {min(changed)}", "keep that in an object or a dict")


def _attributes(real: Any) -> dict[str, Any]:
    """Python fills in names such as `_inverted_` and `__slotnames__` when it first needs them."""
    return {name: x for name, x in vars(real).items() if not name[0] == name[-1] == "_"}
