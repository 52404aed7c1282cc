"""Reads a structure's fields from the CUDA source that declares it, and fills them by name."""

import re
import struct
from collections.abc import Mapping
from typing import Any

_CODES = {"TensorMap": "128s", "i64": "q", "int": "i", "u32": "I", "float": "f"}
_POINTER = "Q"
_DECLARATION = re.compile(r"^\s*(?:const )?(?:unsigned )?(\w+)([\w\s*,]+);", re.MULTILINE)
_ALIGNMENT = 64
"""A tensor map's, to which the compiler pads a structure that has one."""


class Struct:
    """Fields are pointers, numbers or tensor maps. `assertions` let the compiler check them."""

    def __init__(self, source: str, name: str) -> None:
        (body,) = re.findall(rf"^struct (?:\S+ )?{name} {{$(.*?)^}};", source, re.M | re.DOTALL)
        self.name, self.offsets, layout = name, dict[str, int](), ""
        self._pointers = []
        for kind, declarators in _DECLARATION.findall(re.sub("//.*", "", body)):
            for declarator in declarators.split(","):
                code = _POINTER if "*" in declarator else _CODES[kind]
                if code == _POINTER:
                    self._pointers.append(len(self.offsets))
                layout += code
                offset = struct.calcsize(layout) - struct.calcsize(code)
                self.offsets[declarator.replace("*", "").strip()] = offset
        self._size = struct.calcsize(layout)
        self.pack = struct.Struct(f"{layout}{-self._size % _ALIGNMENT}x").pack

    def assertions(self) -> str:
        """C++ that compiles only if the fields lie where `pack` puts them, and none is left out."""
        name = self.name
        checks = [f"OFFSET_OF({name}, {field}) == {at}" for field, at in self.offsets.items()]
        checks.append(f"sizeof({name}) - {self._size} < alignof({name})")
        return "".join(f'\nstatic_assert({check}, "{check}");' for check in checks)

    def fields(self, values: Mapping[str, Any]) -> list[Any]:
        """Takes the values that it has fields for. A pointer is given as a tensor, or None."""
        fields = [values[field] for field in self.offsets]
        for place in self._pointers:
            tensor = fields[place]
            fields[place] = 0 if tensor is None else tensor.data_ptr()
        return fields
