"""A vector type for kernels, so that one instruction serves every fold.

The lanes are the last axis of an array: sixteen of float32, or one of float64. A kernel written
with them compiles to either.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ohdsi_lite.core import Floats

WIDTH = 16
_CACHE_LINE = 64


def aligned_empty(shape: tuple[int, ...], width: int) -> Floats:
    """An array of `shape` vectors, none of which straddles two cache lines."""
    dtype = np.dtype(np.float32 if width == WIDTH else np.float64)
    size = math.prod(shape) * width * dtype.itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(*shape, width)


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, width: int | None = None) -> None:
        self.dtype, self.width = dtype, width or (WIDTH if dtype == types.float32 else 1)
        super().__init__(f"Lanes({dtype}, {self.width})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        number = ir.FloatType() if lanes.dtype == types.float32 else ir.DoubleType()
        vector = ir.VectorType(number, WIDTH) if lanes.width == WIDTH else number
        super().__init__(manager, lanes, vector)


def _as_lanes(context: Any, builder: Any, value: Any, kind: Any, lanes: Lanes) -> Any:
    """Copy a number into every lane."""
    if kind == lanes:
        return value
    number = context.cast(builder, value, kind, lanes.dtype)
    if lanes.width == 1:
        return number
    blank = ir.Constant(context.get_value_type(lanes), None)
    first = builder.insert_element(blank, number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(ir.IntType(32), WIDTH)(None))


def _operands(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    pairs = zip(values, signature.args, strict=True)
    return [_as_lanes(context, builder, *pair, signature.return_type) for pair in pairs]


def _define_arithmetic(operation: Callable[..., Any], instruction: str) -> None:
    def result_type(left: Any, right: Any) -> Lanes | None:
        return next((kind for kind in (left, right) if isinstance(kind, Lanes)), None)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(*_operands(context, builder, signature, values))

    type_callable(operation)(lambda _: result_type)
    for kinds in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        lower_builtin(operation, *kinds)(generate)


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_arithmetic(operator.truediv, "fdiv")


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array, index = signature.args[:2]
    data = context.make_array(array)(context, builder, values[0]).data
    vectors = builder.bitcast(data, context.get_value_type(Lanes(array.dtype)).as_pointer())
    return builder.gep(vectors, [context.cast(builder, values[1], index, types.intp)])


def _instruction(define: Callable[..., Any]) -> Callable[..., Any]:
    return intrinsic(define)


@_instruction
def zeros(_: Any, array: Any) -> Any:
    """A vector of the kind that the array holds."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return ir.Constant(context.get_value_type(signature.return_type), None)

    return Lanes(array.dtype)(array), generate


@_instruction
def doubles(_: Any, vector: Any) -> Any:
    """Sixteen lanes of float32 as sixteen of float64."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.fpext(values[0], context.get_value_type(signature.return_type))

    return Lanes(types.float64, WIDTH)(vector), generate


@_instruction
def load(_: Any, array: Any, index: Any) -> Any:
    """The vector at `index` of a contiguous array, counting through all its leading axes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values), align=4)

    return Lanes(array.dtype)(array, index), generate


@_instruction
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values), align=4)

    return types.none(array, index, vector), generate


@_instruction
def add_to(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _address(context, builder, signature, values)
        builder.store(builder.fadd(builder.load(address, align=4), values[2]), address, align=4)

    return types.none(array, index, vector), generate


@_instruction
def add_to_doubles(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Like `add_to`, for a float64 array with as many lanes as the vector."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data, position, added = values
        if vector.dtype == types.float32:
            added = builder.fpext(added, ir.VectorType(ir.DoubleType(), WIDTH))
        first = context.make_array(array)(context, builder, data).data
        address = builder.gep(builder.bitcast(first, added.type.as_pointer()), [position])
        builder.store(builder.fadd(builder.load(address, align=8), added), address, align=8)

    return types.none(array, types.intp, vector), generate


@_instruction
def if_negative(_: Any, test: Any, then: Any, otherwise: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        tested, *choices = _operands(context, builder, signature, values)
        return builder.select(builder.fcmp_ordered("<", tested, tested.type(None)), *choices)

    return test(test, then, otherwise), generate


def _bounded(comparison: str) -> Callable[..., Any]:
    def define(_: Any, vector: Any, bound: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pair = _operands(context, builder, signature, values)
            return builder.select(builder.fcmp_ordered(comparison, *pair), *pair)

        return vector(vector, bound), generate

    return _instruction(define)


at_most, at_least = _bounded("<"), _bounded(">")


def _constant(kind: Any, number: float) -> Any:
    return kind([kind.element(number)] * WIDTH)


def _polynomial(builder: Any, x: Any, coefficients: list[float]) -> Any:
    """By Estrin's scheme, whose steps wait on each other less than Horner's."""
    terms = [_constant(x.type, coefficient) for coefficient in coefficients]
    while len(terms) > 1:
        pairs = zip(terms[::2], terms[1::2], strict=False)
        odd = terms[-1:] if len(terms) % 2 else []
        terms = [builder.fadd(low, builder.fmul(high, x)) for low, high in pairs] + odd
        x = builder.fmul(x, x)
    return terms[0]


def _c_function(builder: Any, name: str, x: Any) -> Any:
    signature = ir.FunctionType(x.type, [x.type])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), [x])


@_instruction
def exp(_: Any, vector: Any) -> Any:
    """For arguments within 80 of zero. The C library has no vector form."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (x,) = values
        if vector.dtype == types.float64:
            return _c_function(builder, "exp", x)
        # exp(x) = 2^k exp(x - k ln 2). Truncation rounds k once the exponent's bias is added.
        integers = ir.VectorType(ir.IntType(32), WIDTH)
        biased = builder.fptosi(_polynomial(builder, x, [127.5, 1 / math.log(2)]), integers)
        k = builder.fsub(builder.sitofp(biased, x.type), _constant(x.type, 127.0))
        for part in (355 / 512, math.log(2) - 355 / 512):  # the first product is exact
            x = builder.fsub(x, builder.fmul(k, _constant(x.type, part)))
        series = _polynomial(builder, x, [1 / math.factorial(power) for power in range(8)])
        two_to_k = builder.bitcast(builder.shl(biased, _constant(integers, 23)), x.type)
        return builder.fmul(series, two_to_k)

    return vector(vector), generate


@_instruction
def log1p(_: Any, vector: Any) -> Any:
    """For arguments from 0 to 1."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (x,) = values
        if vector.dtype == types.float64:
            return _c_function(builder, "log1p", x)
        # log(1 + x) = 2 atanh(s), where s = x / (2 + x) is at most a third.
        s = builder.fdiv(x, builder.fadd(x, _constant(x.type, 2.0)))
        odd_terms = [2 / power for power in range(1, 15, 2)]
        return builder.fmul(s, _polynomial(builder, builder.fmul(s, s), odd_terms))

    return vector(vector), generate
