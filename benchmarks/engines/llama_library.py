"""The C interface of llama.cpp or of its fork ik_llama.cpp. Their structures change often, so the header is read."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

SCALARS = {"bool": ctypes.c_bool, "float": ctypes.c_float, "size_t": ctypes.c_size_t, "uint32_t": ctypes.c_uint32}
BUILT_IN = ("build/bin", "build/src")


def library_in(source: Path) -> Path | None:
    return next((path for folder in BUILT_IN if (path := source / folder / "libllama.so").exists()), None)


class Library:
    """`source` is a source tree with a CMake build of shared libraries in `build`."""

    def __init__(self, source: Path) -> None:
        self.header = re.sub(r"//.*", "", (source / "include/llama.h").read_text())
        self.library = ctypes.CDLL(str(library_in(source)))
        self.call("backend_init")

    def has(self, name: str) -> bool:
        return hasattr(self.library, f"llama_{name}")

    def call(self, name: str, *arguments: object, result: Any = ctypes.c_int32) -> Any:
        function: Callable[..., Any] = ctypes.CFUNCTYPE(result, *map(_type_of, arguments))(
            (f"llama_{name}", self.library)
        )
        return function(*arguments)

    def handle(self, name: str, *arguments: object) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.call(name, *arguments, result=ctypes.c_void_p))

    def structure(self, name: str) -> Any:
        (body,) = re.findall(rf"struct llama_{name} {{(.*?)}}", self.header, re.DOTALL)
        fields = [(field, _field_type(kind.strip())) for kind, field in re.findall(r"([^;]*\W)(\w+)\s*;", body)]
        return type(name, (ctypes.Structure,), {"_fields_": fields})

    def params(self, name: str, **settings: object) -> Any:
        """The defaults of `llama_NAME_params`, with those of the settings that this library has."""
        params = self.call(f"{name}_default_params", result=self.structure(f"{name}_params"))
        for field in settings.keys() & dict(params._fields_).keys():
            setattr(params, field, settings[field])
        return params


def _field_type(kind: str) -> Any:
    """Whatever is neither a pointer nor one of SCALARS is an enumeration or an int32."""
    return ctypes.c_void_p if "*" in kind or kind.endswith("callback") else SCALARS.get(kind, ctypes.c_int32)


def _type_of(argument: object) -> type:
    return {int: ctypes.c_int64, bytes: ctypes.c_char_p}.get(type(argument), type(argument))
