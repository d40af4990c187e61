"""What the name of a symbol tells: its C++ spelling, its owner and its string ABI."""

import ctypes
import re
from functools import cache

# A name can refer back to its own parts, so its text may grow exponentially with its length.
_MAX_MANGLED_LENGTH = 1024
_MAX_BACK_REFERENCES = 36
_BACK_REFERENCE = re.compile(r"[ST][0-9A-Z]*_")

_TORCH_CXX = re.compile(
    r"_Z(T[VISHW]|GV|Th?n?\d+_)?Z?N[KRO]*(2at|3c10|4c10d|5torch|6caffe2|8pybind11)|_?THP|_Z\d+THP"
)
_TORCH_SHIM = re.compile(r"(aoti_)?torch_[a-z_]")
_STRING_SPELLINGS = re.compile(
    r"std::(__cxx11::)?basic_string<char, std::char_traits<char>, std::allocator<char> >|\[abi:cxx11\]"
)


@cache
def _runtime() -> ctypes.CDLL:
    return ctypes.CDLL("libstdc++.so.6")


def demangle(symbol: str) -> str:
    """The C++ spelling, or the symbol itself if it has none."""
    if (
        not symbol.startswith("_Z")
        or len(symbol) > _MAX_MANGLED_LENGTH
        or len(_BACK_REFERENCE.findall(symbol)) > _MAX_BACK_REFERENCES
    ):
        return symbol
    try:
        runtime = _runtime()
    except OSError:  # Not Linux.
        return symbol
    function = runtime["__cxa_demangle"]
    function.restype = ctypes.c_void_p
    address = function(symbol.encode(), None, None, ctypes.byref(ctypes.c_int()))
    if not address:
        return symbol
    text = ctypes.string_at(address).decode(errors="replace")
    runtime.free(ctypes.c_void_p(address))
    return text


def readable(symbol: str) -> str:
    """Demangled, and spelled the same under both string ABIs."""
    text = _STRING_SPELLINGS.sub(lambda found: "" if found[0][0] == "[" else "std::string", demangle(symbol))
    return text.replace(" >", ">").replace("std::__cxx11::", "std::")


def string_abi(symbol: str) -> int | None:
    """The value of _GLIBCXX_USE_CXX11_ABI that a symbol was compiled under, if it shows."""
    if "St7__cxx11" in symbol or "B5cxx11" in symbol:
        return 1
    return 0 if "Ss" in symbol and re.search(r"std::(basic_)?string\b", demangle(symbol)) else None


def is_torch_cxx(symbol: str) -> bool:
    """Part of torch's C++ API, which changes with every release."""
    return bool(_TORCH_CXX.match(symbol))


def is_torch_shim(symbol: str) -> bool:
    """Part of the C interface beneath torch's stable ABI."""
    return bool(_TORCH_SHIM.match(symbol))


def is_python(symbol: str) -> bool:
    return symbol.startswith(("Py", "_Py"))
