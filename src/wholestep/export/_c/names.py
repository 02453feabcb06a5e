"""Names that are safe in a header which C and C++ programs include."""

import re
from collections.abc import Iterable

from wholestep._base.errors import ArgumentError
from wholestep.export._function import distinct, identifier

_KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept const const_cast
consteval constexpr constinit continue co_await co_return co_yield decltype default delete do double dynamic_cast else
enum explicit export extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return short signed
sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef typeid typename
typeof typeof_unqual union unsigned using virtual void volatile while xor xor_eq
"""
# Compilers and the standard headers define these as macros in lower case.
_MACROS = "linux unix errno stdin stdout stderr assert complex imaginary noreturn"
# A function of the same name would replace the C library's for the whole program, and the kernels call many of them.
_MATH = """
acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 exp10 expm1 fabs floor fma fmax
fmin fmod frexp gamma hypot j0 j1 jn ldexp lgamma log log10 log1p log2 modf nan nearbyint pow remainder rint round
roundeven sin sincos sinh sqrt tan tanh tgamma trunc y0 y1 yn
"""
_LIBRARY = """
main abort abs bzero calloc clock close div exit fclose fopen fprintf fread free fwrite getenv index malloc memcmp
memcpy memmove memset open printf puts qsort raise rand random read realloc remove rename scanf select signal sleep
srand strlen system time write
"""
_RESERVED = frozenset(f"{_KEYWORDS} {_MACROS}".split())
_TAKEN = _RESERVED | {*_LIBRARY.split(), *(name + suffix for name in _MATH.split() for suffix in ("", "f", "l"))}
DEFAULT_NAME = "model"


def function_name(given: str | None, own: str) -> str:
    """The name that was given, checked. Without one it is the function's or the file's `own`, if C allows that."""
    if given is None:
        return DEFAULT_NAME if _fault(own) else own
    if fault := _fault(given):
        raise ArgumentError(f"export.c: the name {given!r} {fault}. Choose another, such as {DEFAULT_NAME!r}.")
    return given


def parameter_names(paths: Iterable[str], *, taken: Iterable[str]) -> list[str]:
    """Distinct names in lower case, so that none is a macro or a type of the standard headers."""
    names = (identifier(path).lower() for path in paths)
    names = (
        f"array_{name}" if name[0].isdigit() else f"{name}_array" if name.endswith("_t") else name for name in names
    )
    return distinct(names, taken=[*_RESERVED, *taken])


def _fault(name: object) -> str | None:
    if not (isinstance(name, str) and re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name)):
        return "is not a C identifier, which has only letters, digits and underscores, and begins with no digit"
    if name.startswith("_") or name.endswith("_t") or name in _TAKEN:
        return "is reserved by C, C++ or the C library"
    return None
