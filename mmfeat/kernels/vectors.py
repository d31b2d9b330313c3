"""Sixteen-lane vectors and raw addresses for numba kernels.

LLVM does not find a byte transposition by itself, and its loop vectoriser leaves widths such as 13 or 40
mostly scalar. These operations are plain LLVM vector IR, so they compile for any processor. Addresses are
not checked: callers compare sizes with the file first.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
CACHE_LINE = 64

_I32 = ir.IntType(32)


class Lanes(types.Type):
    """numba's type for a vector of `LANES` values."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    """Represents `Lanes` as one LLVM vector."""

    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), LANES))


def _indices(values: Any) -> Any:
    values = list(values)
    return ir.Constant(ir.VectorType(_I32, len(values)), values)


def _splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(value.type, LANES), None), value, _I32(0))
    return builder.shuffle_vector(first, first, _indices([0] * LANES))


def _as_lanes(context: Any, builder: Any, value: Any, given: Any, lanes: Lanes) -> Any:
    if isinstance(given, Lanes):
        return value
    return _splat(builder, context.cast(builder, value, given, lanes.dtype))


@intrinsic
def pointer(typing: Any, address: Any, dtype: Any) -> Any:
    """An address as a typed pointer, for `numba.carray`."""
    result = types.CPointer(dtype.instance_type)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, dtype), emit


@intrinsic
def peek(typing: Any, address: Any, dtype: Any) -> Any:
    """One value from an address of any alignment."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element = context.get_value_type(dtype.instance_type)
        return builder.load(builder.inttoptr(args[0], element.as_pointer()), align=1)

    return dtype.instance_type(types.int64, dtype), emit


@intrinsic
def copy_bytes(typing: Any, target: Any, source: Any, nbytes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, start = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Ask for a cache line. It never faults, whatever the address."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], cgutils.voidptr_t), _I32(0), _I32(2), _I32(1)])

    return types.void(types.int64), emit


@intrinsic
def load(typing: Any, address: Any, dtype: Any) -> Any:
    result = Lanes(dtype.instance_type)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], context.get_value_type(result).as_pointer()), align=1)

    return result(types.int64, dtype), emit


@intrinsic
def load_across(typing: Any, address: Any, stride: Any, count: Any, dtype: Any) -> Any:
    """Four values from each of 16 places, transposed: lane i of result j is value j of place i.

    Places from `count` on repeat the last one, so that nothing beyond it is read.
    """
    result = types.UniTuple(Lanes(dtype.instance_type), 4)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start, step, places = args[:3]
        four = ir.VectorType(context.get_value_type(dtype.instance_type), 4).as_pointer()
        last = builder.sub(places, places.type(1))
        parts = []
        for lane in map(places.type, range(LANES)):
            place = builder.select(builder.icmp_signed("<", lane, last), lane, last)
            at = builder.add(start, builder.mul(place, step))
            parts.append(builder.load(builder.inttoptr(at, four), align=1))
        while len(parts) > 2:
            both = _indices(range(2 * parts[0].type.count))
            parts = [builder.shuffle_vector(*parts[i : i + 2], both) for i in range(0, len(parts), 2)]
        values = [builder.shuffle_vector(*parts, _indices(range(j, 4 * LANES, 4))) for j in range(4)]
        return context.make_tuple(builder, result, values)

    return result(types.int64, types.int64, types.int64, dtype), emit


@intrinsic
def store(typing: Any, address: Any, lanes: Any, count: Any) -> Any:
    """Write the first `count` float32 lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start, values, wanted = args
        target = builder.inttoptr(start, values.type.as_pointer())
        with builder.if_else(builder.icmp_signed(">=", wanted, wanted.type(LANES))) as (whole, part):
            with whole:
                builder.store(values, target, align=1)
            with part:
                limit = _splat(builder, builder.trunc(wanted, _I32))
                mask = builder.icmp_signed("<", _indices(range(LANES)), limit)
                kind = ir.FunctionType(ir.VoidType(), [values.type, target.type, _I32, mask.type])
                name = f"llvm.masked.store.v{LANES}f32.p0"
                function = cgutils.get_or_insert_function(builder.module, kind, name)
                builder.call(function, [values, target, _I32(1), mask])

    return types.void(types.int64, Lanes(types.float32), types.int64), emit


@intrinsic
def convert(typing: Any, lanes: Any, dtype: Any) -> Any:
    """Integers to floats, or floats to another width; a number fills every lane."""
    result = Lanes(dtype.instance_type)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not isinstance(lanes, Lanes):
            return _as_lanes(context, builder, args[0], lanes, result)
        if isinstance(lanes.dtype, types.Integer):
            change = builder.sitofp if lanes.dtype.signed else builder.uitofp
        else:
            change = builder.fpext if lanes.dtype.bitwidth < result.dtype.bitwidth else builder.fptrunc
        return change(args[0], context.get_value_type(result))

    return result(lanes, dtype), emit


@intrinsic
def multiply_add(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend` in float32, rounded once."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(args[0].type, [args[0].type] * 3)
        return builder.call(
            cgutils.get_or_insert_function(builder.module, kind, f"llvm.fma.v{LANES}f32"), args
        )

    lanes = Lanes(types.float32)
    return lanes(lanes, lanes, lanes), emit


@intrinsic
def where(typing: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(*args)

    return chosen(condition, chosen, otherwise), emit


def _define(operation: Any, instruction: Callable[..., Any], result: Lanes | None = None) -> None:
    """Give `Lanes` an operator. A number on its right is converted to the lanes' type."""

    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return instruction(builder, args[0], _as_lanes(context, builder, args[1], right, left))

        return (result or left)(left, right), emit

    @overload(operation)
    def choose(left, right):  # type: ignore[no-untyped-def]  # numba wants the lambda's very signature.
        return (lambda left, right: apply(left, right)) if isinstance(left, Lanes) else None


# Without fast-math flags LLVM never fuses a multiplication with an addition.
_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.rshift, ir.IRBuilder.lshr)
_define(operator.and_, ir.IRBuilder.and_)
_define(
    operator.gt, lambda builder, left, right: builder.fcmp_ordered(">", left, right), Lanes(types.boolean)
)
