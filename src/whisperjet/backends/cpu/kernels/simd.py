"""What kernels are written in: raw memory, atomics, and `Group`, a vector of 64 floats with arithmetic."""

import operator
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import njit, types
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from whisperjet.backends.cpu.layout import GROUP
from whisperjet.backends.cpu.tiles import F32, I8, I16, I32, I64, POINTER, VOID, Builder, every

Group = Any
"""The annotation for values of `GroupType`."""
Scalar = Any
"""The annotation for a float32."""
FLOATS, INTS, BYTES = (ir.VectorType(kind, GROUP) for kind in (F32, I32, I8))
ROUNDER = 1.5 * 2**23
"""Adding this rounds a small float to an integer, which is left in the sum's low bits."""
FIXED = 2**9
"""Adding this to a number from 0 to 256 leaves it in the sum's low bits, with 14 of them after the point."""

_BARE: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
kernel: Callable[[Callable[..., Any]], Any] = njit(error_model="numpy", forceinline=True, **_BARE)


class GroupType(types.Type):
    def __init__(self) -> None:
        super().__init__("Group")


group, address, f32, void = GroupType(), types.int64, types.float32, types.void


@register_model(GroupType)
class GroupModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: GroupType) -> None:
        super().__init__(manager, kind, FLOATS)


def _builder(builder: ir.IRBuilder) -> Builder:
    b = Builder()
    b.position_at_end(builder.block)
    return b


def primitive(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turns a function that emits LLVM IR into one that kernels can call."""

    def define(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> Any:
            value = emit(_builder(builder), *args)
            builder.position_at_end(builder.block)
            return context.get_dummy_value() if signature.return_type == void else value

        def function(*args: Any) -> Any:
            raise TypeError("only kernels can call this")

        template = type("Primitive", (ConcreteTemplate,), {"key": function, "cases": [signature]})
        infer_global(function, types.Function(template))
        lower_builtin(function, *signature.args)(lower)
        return function

    return define


def linked(name: str, signature: Any, result: ir.Type) -> Any:
    """A function of the path's own module. Numba's copy of a kernel never runs, so any address satisfies it."""
    llvm.add_symbol(name, 1)
    return primitive(signature)(lambda b, *args: b.invoke(name, result, *args))


tile = linked("tile", void(*[address] * 9), VOID)
load_halves = linked("load_halves", group(address), FLOATS)
store_halves = linked("store_halves", void(address, group), VOID)
relax = linked("relax", void(), VOID)
weight_offset, weight_max, weight_norm, input_norm = (
    linked(name, f32(), F32) for name in ("weight_offset", "weight_max", "weight_norm", "input_norm")
)


def _pointer(kind: Any, element: ir.Type) -> Any:
    return primitive(types.CPointer(kind)(address))(lambda b, at: b.inttoptr(at, element.as_pointer()))


floats, shorts = _pointer(f32, F32), _pointer(types.int16, I16)
ints, words = _pointer(types.int32, I32), _pointer(types.int64, I64)
load = primitive(group(address))(lambda b, at: b.read(FLOATS, at))
store = primitive(void(address, group))(lambda b, at, value: b.write(value, at))
splat = primitive(group(f32))(lambda b, value: b.splat(value, GROUP))
prefetch = primitive(void(address))(lambda b, at: b.prefetch(at))
absolute = primitive(group(group))(lambda b, x: b.invoke(f"llvm.fabs.v{GROUP}f32", FLOATS, x))
roots = primitive(group(group))(lambda b, x: b.invoke(f"llvm.sqrt.v{GROUP}f32", FLOATS, x))
root = primitive(f32(f32))(lambda b, x: b.invoke("llvm.sqrt.f32", F32, x))
load_bytes = primitive(group(address))(lambda b, at: b.sitofp(b.read(BYTES, at), FLOATS))

acquire = primitive(address(address))(lambda b, at: b.load_atomic(b.inttoptr(at, POINTER), "acquire", 8, typ=I64))
exchange = primitive(address(address, address))(
    lambda b, at, value: b.atomic_rmw("xchg", b.inttoptr(at, I64.as_pointer()), value, "acq_rel")
)
fetch_add = primitive(address(address, address))(
    lambda b, at, value: b.atomic_rmw("add", b.inttoptr(at, I64.as_pointer()), value, "acq_rel")
)
call_c = primitive(void(address, types.int32))(
    lambda b, function, value: b.call(b.inttoptr(function, ir.FunctionType(VOID, [I32]).as_pointer()), [value])
)


def _larger(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _reduce(b: Builder, x: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    while (lanes := x.type.count) > 1:
        x = combine(b, b.pick(x, list(range(lanes // 2))), b.pick(x, list(range(lanes // 2, lanes))))
    return b.extract_element(x, I32(0))


maximum = primitive(group(group, group))(_larger)
largest = primitive(f32(group))(lambda b, x: _reduce(b, x, _larger))
total = primitive(f32(group))(lambda b, x: _reduce(b, x, Builder.fadd))


@primitive(f32(group, address))
def lane_total(b: Builder, x: ir.Value, lane: ir.Value) -> ir.Value:
    """The sum of the values that go to 16-bit lane 0 or 1, on paths that sum in pairs."""
    while (lanes := x.type.count) > 4:
        x = b.fadd(b.pick(x, list(range(lanes // 2))), b.pick(x, list(range(lanes // 2, lanes))))
    return b.extract_element(b.fadd(b.pick(x, [0, 2]), b.pick(x, [1, 3])), lane)


@primitive(address(group, f32))
def lanes_above(b: Builder, x: ir.Value, floor: ir.Value) -> ir.Value:
    """A bit for each lane."""
    return b.bitcast(b.fcmp_ordered(">", x, b.splat(floor, GROUP)), I64)


count_bits = primitive(address(address))(lambda b, bits: b.ctpop(bits))
lowest_bit = primitive(address(address))(lambda b, bits: b.cttz(bits, ir.IntType(1)(1)))


@primitive(group(address))
def load_nibbles(b: Builder, at: ir.Value) -> ir.Value:
    pairs = b.pick(b.read(ir.VectorType(I8, GROUP // 2), at), [lane // 2 for lane in range(GROUP)])
    return b.uitofp(b.and_(b.lshr(pairs, BYTES([0, 4] * (GROUP // 2))), every(BYTES, 15)), FLOATS)


@primitive(void(address, group))
def store_bytes(b: Builder, at: ir.Value, rounded: ir.Value) -> None:
    """Takes values with `ROUNDER` added."""
    b.write(b.trunc(b.bitcast(rounded, INTS), BYTES), at)


@primitive(void(address, group, group, group, group))
def store_interleaved(b: Builder, at: ir.Value, *rounded: ir.Value) -> None:
    """Takes values with `ROUNDER` added, and stores each lane's four bytes side by side."""
    merged = INTS(None)
    for index, value in enumerate(rounded):
        merged = b.or_(merged, b.shl(b.and_(b.bitcast(value, INTS), every(INTS, 255)), every(INTS, 8 * index)))
    b.write(merged, at)


@primitive(group(group, group))
def scale_by_power(b: Builder, x: ir.Value, rounded: ir.Value) -> ir.Value:
    """`x * 2**n`, given n with `ROUNDER` added."""
    return b.bitcast(b.add(b.bitcast(x, INTS), b.shl(b.bitcast(rounded, INTS), every(INTS, 23))), FLOATS)


@primitive(group(group))
def fixed_as_float(b: Builder, x: ir.Value) -> ir.Value:
    """Given a number with `FIXED` added, the float whose exponent is its whole part and whose mantissa is the rest."""
    return b.bitcast(b.shl(b.bitcast(x, INTS), every(INTS, 9)), FLOATS)


@primitive(group(group))
def mantissa(b: Builder, x: ir.Value) -> ir.Value:
    """From 1 to 2."""
    return b.bitcast(b.or_(b.and_(b.bitcast(x, INTS), every(INTS, 0x007FFFFF)), every(INTS, 0x3F800000)), FLOATS)


def _arithmetic(symbol: Callable[[Any, Any], Any], instruction: str) -> None:
    """Defines an operator between groups, or a group and a number."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        scalars = [
            v if t == group else context.cast(builder, v, t, f32) for v, t in zip(args, signature.args, strict=True)
        ]
        b = _builder(builder)
        value = getattr(b, instruction)(
            *(v if v.type == FLOATS else b.splat(v, GROUP) for v in scalars), flags=["contract"]
        )
        builder.position_at_end(builder.block)
        return value

    type_callable(symbol)(lambda _context: lambda x, y: group if group in (x, y) else None)
    for operands in ((GroupType, GroupType), (GroupType, types.Number), (types.Number, GroupType)):
        lower_builtin(symbol, *operands)(lower)


for _name, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _arithmetic(getattr(operator, _name), _instruction)
    _arithmetic(getattr(operator, f"i{_name}"), _instruction)


def _tuple_type(cls: Any) -> Any:
    members = [address if kind is int else _tuple_type(kind) for kind in cls.__annotations__.values()]
    return types.BaseTuple.from_types(members, cls)


def _fields(_context: Any, cls: Any, _at: Any) -> Any:
    """Reads one of `layout`'s tuples from consecutive words."""
    kind = _tuple_type(cls.instance_class)

    def lower(context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        return builder.load(builder.inttoptr(args[1], context.get_value_type(kind).as_pointer()))

    return kind(cls, address), lower


fields: Any = intrinsic(_fields)
