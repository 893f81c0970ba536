"""A float32 vector type for numba, whose loop vectoriser will not keep sums in registers.

A vector may have any width: LLVM spreads it over the machine's registers.
"""

import math
import operator
import platform
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model

F = TypeVar("F", bound=Callable[..., Any])
Vec = Any  # exists only inside compiled code

_FEATURES = (
    get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
).split(",")
LANES = 8
WIDE = 32 if "+avx512bw" in _FEATURES else 16  # two registers' worth on x86, and four on Arm
# Without F16C, LLVM converts float16 on x86 by calling a library that numba does not link.
HAS_FLOAT16 = "+f16c" in _FEATURES or platform.machine().lower() in ("aarch64", "arm64")
# Arm multiplies no more 16-bit integers at once than float32 numbers, so it would gain nothing.
HAS_INT16 = "+avx2" in _FEATURES
_HAS_VNNI = ("+avx512vnni" if WIDE == 32 else "+avxvnni") in _FEATURES

signed = cast(Callable[[int], int], np.int64)  # for the index of a `prange`, which is unsigned

# On macOS, a third OpenMP library beside torch's and scikit-learn's can crash the process.
if sys.platform == "darwin" and numba.config.THREADING_LAYER == "default":
    numba.config.THREADING_LAYER = "workqueue"

_FLOAT, _INT, _SHORT = ir.FloatType(), ir.IntType(32), ir.IntType(16)


def kernel(function: F) -> F:
    """Called from Python. Its `prange` loops use all threads, and it works without its cache."""
    options = {"parallel": True, "nogil": True, "error_model": "numpy"}
    uncached = numba.njit(**options)(function)
    try:
        current = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # neither the package nor the home folder is writable
        return cast(F, uncached)

    def call(*arguments: Any) -> Any:
        nonlocal current
        try:
            return current(*arguments)
        except Exception:  # a kernel itself never raises, so the cache is damaged or the disk full
            if current is uncached:
                raise
        if not current.signatures:
            with suppress(OSError):
                current.recompile()  # with nothing to compile, this only empties the cache's index
        current = uncached
        return current(*arguments)

    return cast(F, call)


def inlined(function: F) -> F:
    """Called from a kernel. Without numba's runtime, passing an array counts no references."""
    return cast(F, numba.njit(forceinline=True, error_model="numpy", _nrt=False)(function))


def _primitive(typer: Callable[..., Any]) -> Callable[..., Vec]:
    return cast(Callable[..., Vec], intrinsic(prefer_literal=True)(typer))


class _VecType(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(name=f"Vec{width}")


@register_model(_VecType)
class _VecModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _VecType) -> None:
        super().__init__(manager, kind, ir.VectorType(_FLOAT, kind.width))


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Of element `args[1]` of the contiguous array `args[0]`, taken as flat."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    return builder.gep(array.data, [context.cast(builder, args[1], signature.args[1], types.intp)])


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, width: int) -> Any:
    if isinstance(kind, _VecType):
        return value
    scalar = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(ir.VectorType(_FLOAT, width)(None), scalar, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, width)(None))


def _call(builder: Any, name: str, result: Any, args: list[Any], **flags: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args, **flags)


def _as_stored(array: Any, width: int) -> Any:
    """numba has no float16 arrays, so an array of uint16 stands for one."""
    return ir.VectorType(ir.HalfType() if array.dtype == types.uint16 else _FLOAT, width)


@_primitive
def load(_: Any, array: Any, index: Any, width: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _as_stored(array, width.literal_value).as_pointer()
        address = builder.bitcast(_address(context, builder, signature, args), pointer)
        stored = builder.load(address, align=array.dtype.bitwidth // 8)
        return builder.fpext(stored, ir.VectorType(_FLOAT, width.literal_value))

    return _VecType(width.literal_value)(array, index, width), emit


@_primitive
def item(_: Any, array: Any, index: Any) -> Any:
    """One number, with no test for a negative index."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args))

    return array.dtype(array, index), emit


@_primitive
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        stored = builder.fptrunc(args[2], _as_stored(array, vector.width))
        address = builder.bitcast(
            _address(context, builder, signature, args), stored.type.as_pointer()
        )
        builder.store(stored, address, align=array.dtype.bitwidth // 8)

    return types.void(array, index, vector), emit


@_primitive
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Ask for a cache line. An index past the end is harmless."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, args), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, _INT(0), _INT(2), _INT(1)])

    return types.void(array, index), emit


@_primitive
def splat(_: Any, value: Any, width: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _as_vector(context, builder, args[0], value, width.literal_value)

    return _VecType(width.literal_value)(value, width), emit


def _part(builder: Any, vector: Any, start: int, width: int) -> Any:
    lanes = ir.VectorType(_INT, width)(list(range(start, start + width)))
    return builder.shuffle_vector(vector, vector, lanes)


@_primitive
def half_of(_: Any, vector: Any, which: Any) -> Any:
    """The first (0) or the second (1) half of a vector."""
    width = vector.width // 2

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _part(builder, args[0], which.literal_value * width, width)

    return _VecType(width)(vector, which), emit


def _sum(builder: Any, vector: Any) -> Any:
    name = f"llvm.vector.reduce.fadd.v{vector.type.count}f32"
    return _call(builder, name, _FLOAT, [_FLOAT(-0.0), vector], fastmath=("reassoc",))


@_primitive
def total(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _sum(builder, args[0])

    return types.float32(vector), emit


@_primitive
def dot(_: Any, a: Any, b: Any) -> Any:
    """As `total(a * b)`, but with fused multiply-adds, which round differently."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        step = math.gcd(a.width, 2 * LANES)
        sums = None
        for at in range(0, a.width, step):
            x, y = (_part(builder, vector, at, step) for vector in args)
            sums = _fused(builder, x, y, sums) if sums else builder.fmul(x, y)
        return _sum(builder, sums)

    return types.float32(a, b), emit


@_primitive
def repeated(_: Any, vector: Any, count: Any) -> Any:
    """A tuple of that many copies."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.pack_array(builder, [args[0]] * count.literal_value)

    return types.containers.UniTuple(vector, count.literal_value)(vector, count), emit


@_primitive
def on_stack(_: Any, vectors: Any) -> Any:
    """A pointer to a copy of a tuple. Indexing the tuple itself would keep it in registers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(cgutils.alloca_once_value(builder, args[0]), [_INT(0), _INT(0)])

    return types.misc.CPointer(vectors.dtype)(vectors), emit


@_primitive
def fma_rows(_: Any, array: Any, index: Any, stride: Any, vector: Any, sums: Any, rows: Any) -> Any:
    """The tuple `sums`, with array[index + i * stride] * vector added to each i below `rows`.

    An int32 array holds pairs of int16. So do the bits of `vector` then, and the sums are int32.
    """
    add_product = _add_pairs if array.dtype == types.int32 else _fused

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, result = _address(context, builder, signature, args), args[4]
        for i in range(sums.count):
            old = builder.extract_value(result, i)
            slot = cgutils.alloca_once_value(builder, old)
            with builder.if_then(builder.icmp_signed("<", args[5].type(i), args[5])):
                number = builder.load(builder.gep(address, [builder.mul(args[2], args[2].type(i))]))
                bits = builder.bitcast(number, _FLOAT)
                factor = _as_vector(context, builder, bits, types.float32, vector.width)
                builder.store(add_product(builder, factor, args[3], old), slot)
            result = builder.insert_value(result, builder.load(slot), i)
        return result

    return sums(array, index, stride, vector, sums, rows), emit


def _fused(builder: Any, *args: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{args[0].type.count}f32", args[0].type, list(args))


def _add_pairs(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    """sums + a0 * b0 + a1 * b1 in each lane, one register at a time."""
    half, totals = WIDE // 2, []
    integers, shorts = ir.VectorType(_INT, half), ir.VectorType(_SHORT, WIDE)
    for at in (0, half):
        parts = [builder.bitcast(_part(builder, v, at, half), integers) for v in (sums, a, b)]
        if _HAS_VNNI:
            # No sum saturates. LLVM would split the plain form in two, at half the speed.
            totals.append(_call(builder, f"llvm.x86.avx512.vpdpwssds.{32 * half}", integers, parts))
        else:
            name = "llvm.x86.avx512.pmaddw.d.512" if WIDE == 32 else "llvm.x86.avx2.pmadd.wd"
            pairs = [builder.bitcast(part, shorts) for part in parts[1:]]
            totals.append(builder.add(parts[0], _call(builder, name, integers, pairs)))
    joined = builder.shuffle_vector(*totals, ir.VectorType(_INT, WIDE)(list(range(WIDE))))
    return builder.bitcast(joined, sums.type)


@_primitive
def from_int32(_: Any, vector: Any) -> Any:
    """The values of the integers whose bits it holds."""

    def operation(builder: Any, bits: Any) -> Any:
        return builder.sitofp(builder.bitcast(bits, ir.VectorType(_INT, vector.width)), bits.type)

    return _lanewise(operation, vector)


@_primitive
def store_rounded(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store the nearest int16 values, two in each element of an int32 array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        # The addition rounds into the low bits. Unlike a conversion, it is defined for NaN.
        shifted = builder.fadd(args[2], args[2].type([1.5 * 2**23] * vector.width))
        bits = builder.bitcast(shifted, ir.VectorType(_INT, vector.width))
        shorts = builder.trunc(bits, ir.VectorType(_SHORT, vector.width))
        address = _address(context, builder, signature, args)
        builder.store(shorts, builder.bitcast(address, shorts.type.as_pointer()), align=4)

    return types.void(array, index, vector), emit


@_primitive
def largest(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, f"llvm.vector.reduce.fmax.v{vector.width}f32", _FLOAT, list(args))

    return types.float32(vector), emit


def _lanewise(operation: Callable[..., Any], *kinds: Any) -> Any:
    """Types and emits an operation in which a number stands for a vector full of it."""
    result = next(kind for kind in kinds if isinstance(kind, _VecType))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(args, kinds, strict=True)
        return operation(builder, *(_as_vector(context, builder, *p, result.width) for p in pairs))

    return result(*kinds), emit


@_primitive
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c"""
    return _lanewise(_fused, a, b, c)


@_primitive
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    def operation(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)

    return _lanewise(operation, a, b, then, otherwise)


@_primitive
def _low_bits_as_exponent(_: Any, vector: Any) -> Any:
    def operation(builder: Any, floats: Any) -> Any:
        integers = ir.VectorType(_INT, vector.width)
        shifted = builder.shl(builder.bitcast(floats, integers), integers([23] * vector.width))
        return builder.bitcast(shifted, floats.type)

    return _lanewise(operation, vector)


def _define_operator(python_operator: Any, instruction: str) -> None:
    @_primitive
    def apply(_: Any, a: Any, b: Any) -> Any:
        return _lanewise(getattr(ir.IRBuilder, instruction), a, b)

    def choose(a, b):  # type: ignore[no-untyped-def]  # numba compares the two signatures
        if isinstance(a, _VecType) or isinstance(b, _VecType):
            return lambda a, b: apply(a, b)
        return None

    overload(python_operator, jit_options={"forceinline": True})(choose)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)

_ROUNDER = float(1.5 * 2**23 + 127)  # adding it leaves round(x) + 127 in a float's low bits
_LOG2_E = float(np.log2(np.e))
_LN2_HIGH = 355 / 512  # few bits, so its product with the exponent is exact
_LN2_LOW = float(np.log(2)) - _LN2_HIGH


@inlined
def exp(x: Vec) -> Vec:
    """To float32's precision between -60 and 60, and flat outside, where denormals would lurk."""
    x = if_less(x, -60.0, -60.0, if_less(60.0, x, 60.0, x))
    rounded = fma(x, _LOG2_E, _ROUNDER)
    n = rounded - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    series = fma(fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24), r, 1 / 6)
    series = fma(fma(fma(series, r, 0.5), r, 1.0), r, 1.0)
    return series * _low_bits_as_exponent(rounded)
