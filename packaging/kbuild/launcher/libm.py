"""Has clang treat calls of the maths library as GCC does.

GCC turns `pow(x, 2)` into a product, and `floor` into a few instructions; clang calls the library for both,
at many times the cost. clang turns `pow(8, x)` into `exp2(3 * x)`, which rounds differently. So the C
library's declarations become definitions that do what GCC does.
"""

import re

from kbuild.launcher.unit import Piece

FLAGS = [f"-fno-builtin-pow{suffix}" for suffix in ("", "f", "l")]

_DECLARATION = rb"extern (float|double) (%s)(f?) \(\1 __x(?:, \1 __y)?\)[^;\n]*;"
_BUILTIN = rb"__builtin_((?:%s)f?)\("
_INLINE = b"static inline __attribute__((always_inline)) "
_POW = (
    b'%(type)s __kbuild_%(name)s(%(type)s, %(type)s) noexcept __asm__("%(name)s"); '
    + _INLINE
    + b"%(type)s %(name)s(%(type)s __x, %(type)s __y) noexcept {"
    b" if (__builtin_constant_p(__y)) {"
    b"  if (__y == 2) return __x * __x;"
    b"  if (__y == 1) return __x;"
    b"  if (__y == -1) return 1 / __x;"
    b"  if (__builtin_constant_p(__x)) return __builtin_elementwise_pow(__x, __y); }"
    b" return __kbuild_%(name)s(__x, __y); }"
)
# From 2^52 on every number is whole.
_ROUND = (
    _INLINE + b"%(type)s %(name)s(%(type)s __x) noexcept {"
    b" if (!(__builtin_elementwise_abs(__x) < 0x1p52f)) return __x;"
    b" %(type)s __whole = (long long)__x;"
    b" return __builtin_elementwise_copysign(%(rounded)s, __x); }"
)
_ROUNDED = {
    b"floor": b"__whole - (__whole > __x)",
    b"ceil": b"__whole + (__whole < __x)",
    b"trunc": b"__whole",
}


def _definition(declared: re.Match[bytes]) -> bytes:
    kind, function, suffix = declared.groups()
    fields = {b"type": kind, b"name": function + suffix, b"rounded": _ROUNDED.get(function, b"")}
    return (_POW if function == b"pow" else _ROUND) % fields


def as_gcc_calls_it(pieces: list[Piece], *, has_rounding_instruction: bool) -> list[Piece]:
    names = b"|".join([b"pow", *([] if has_rounding_instruction else _ROUNDED)])

    def rewritten(piece: Piece) -> Piece:
        if piece.owner == "system" and piece.name.endswith("/bits/mathcalls.h"):
            return piece._replace(text=re.sub(_DECLARATION % names, _definition, piece.text))
        if piece.owner == "system" and piece.name.endswith("/cmath"):
            return piece._replace(text=re.sub(_BUILTIN % names, rb"::\1(", piece.text))
        return piece

    return list(map(rewritten, pieces))
