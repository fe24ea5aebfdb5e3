"""The tile generator: all that differs between instruction sets, as one LLVM module that the kernels link with.

`tile(kind, rows, x, x_stride, panel, groups, out, ahead, pace)` multiplies up to six rows of activations by a
panel of weights, into float32 `out[rows][64]`. Meanwhile it prefetches from `ahead`, moving on `pace` bytes for
each cache line of weights that it reads.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product

from llvmlite import ir

from whisperjet.backends.cpu.layout import (
    BLOCK_BYTES,
    FLOAT16,
    FLOAT_GROUP,
    GROUP,
    INT4,
    INT8,
    KINDS,
    PACKED_GROUP,
    TILE_BYTES,
    TILE_ROWS,
)
from whisperjet.backends.cpu.paths import KernelPath

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, POINTER, VOID = ir.FloatType(), ir.PointerType(), ir.VoidType()
STRIDE = 8
"""Inputs per turn of the inner loop."""


class Builder(ir.IRBuilder):
    """An IR builder whose addresses are integers."""

    def offset(self, base: ir.Value, *terms: int | tuple[ir.Value, int]) -> ir.Value:
        for term in terms:
            base = self.add(base, I64(term) if isinstance(term, int) else self.mul(term[0], I64(term[1])))
        return base

    def read(self, kind: ir.Type, address: ir.Value) -> ir.Value:
        return self.load(self.inttoptr(address, POINTER), align=1, typ=kind)

    def write(self, value: ir.Value, address: ir.Value) -> None:
        self.store(value, self.inttoptr(address, POINTER), align=1)

    def splat(self, value: ir.Value, lanes: int) -> ir.Value:
        one = self.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, I32(0))
        return self.pick(one, [0] * lanes)

    def pick(self, vector: ir.Value, lanes: list[int]) -> ir.Value:
        return self.shuffle_vector(vector, vector, ir.VectorType(I32, len(lanes))(lanes))

    def invoke(self, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
        function = self.module.globals.get(name)
        if function is None:
            function = ir.Function(self.module, ir.FunctionType(result, [arg.type for arg in args]), name)
        return self.call(function, args)

    def prefetch(self, address: ir.Value) -> None:
        self.invoke("llvm.prefetch.p0", VOID, self.inttoptr(address, POINTER), I32(0), I32(2), I32(1))

    def variable(self, kind: ir.Type) -> ir.Value:
        with self.goto_entry_block():
            return self.alloca(kind)

    @contextmanager
    def repeat(self, count: ir.Value) -> Iterator[ir.Value]:
        """A loop that runs at least once, and that LLVM leaves rolled."""
        before, body = self.block, self.append_basic_block()
        self.branch(body)
        self.position_at_end(body)
        index = self.phi(I64)
        index.add_incoming(I64(0), before)
        yield index
        following, after = self.add(index, I64(1)), self.append_basic_block()
        index.add_incoming(following, self.block)
        self.cbranch(self.icmp_signed("<", following, count), body, after)
        self.position_at_end(after)


def every(kind: ir.VectorType, value: float) -> ir.Value:
    return kind([value] * kind.count)


def widen_halves(b: Builder, path: KernelPath, bits: ir.Value) -> ir.Value:
    lanes = bits.type.count
    floats, ints = ir.VectorType(F32, lanes), ir.VectorType(I32, lanes)
    if path.features:
        return b.fpext(b.bitcast(bits, ir.VectorType(ir.HalfType(), lanes)), floats)
    # Plain x86-64 would call a compiler's runtime library. Move the fields into place, and rebias by multiplying.
    moved = b.and_(b.shl(b.sext(bits, ints), every(ints, 13)), every(ints, 0x8FFFE000))
    return b.fmul(b.bitcast(moved, floats), every(floats, 2.0**112))


def narrow_to_halves(b: Builder, path: KernelPath, values: ir.Value) -> ir.Value:
    lanes = values.type.count
    shorts, ints = ir.VectorType(I16, lanes), ir.VectorType(I32, lanes)
    if path.features:
        return b.bitcast(b.fptrunc(values, ir.VectorType(ir.HalfType(), lanes)), shorts)
    bits = b.add(b.bitcast(b.fmul(values, every(values.type, 2.0**-112)), ints), every(ints, 0x1000))
    sign = b.and_(b.lshr(bits, every(ints, 16)), every(ints, 0x8000))
    return b.trunc(b.or_(b.lshr(bits, every(ints, 13)), sign), shorts)


class FloatProduct:
    """One step is one input."""

    step, group_bytes = 1, FLOAT_GROUP

    def __init__(self, b: Builder, path: KernelPath, kind: int) -> None:
        self.b, self.path, self.kind = b, path, kind
        self.column_bytes = 2 if kind == FLOAT16 else 4
        self.floats = self.sums = ir.VectorType(F32, path.lanes)

    def start(self, group: ir.Value) -> ir.Value:
        return self.floats(None)

    def inputs(self, group: ir.Value, turn: ir.Value, step: int) -> ir.Value:
        return self.b.splat(self.b.read(F32, self.b.offset(group, (turn, 4 * STRIDE), 4 * step)), self.path.lanes)

    def weights(self, columns: ir.Value, turn: ir.Value, step: int) -> ir.Value:
        line = GROUP * self.column_bytes
        address = self.b.offset(columns, (turn, line * STRIDE), line * step)
        if self.kind == FLOAT16:
            return widen_halves(self.b, self.path, self.b.read(ir.VectorType(I16, self.path.lanes), address))
        return self.b.read(self.floats, address)

    def add(self, sums: ir.Value, inputs: ir.Value, weights: ir.Value) -> ir.Value:
        return self.b.invoke(f"llvm.fmuladd.v{self.path.lanes}f32", self.floats, inputs, weights, sums)

    def finish(self, total: ir.Value, sums: ir.Value, group: ir.Value, columns: ir.Value) -> ir.Value:
        return self.b.fadd(total, sums)


class IntegerProduct:
    """One step is four inputs."""

    step, group_bytes, column_bytes = 4, PACKED_GROUP, 4

    def __init__(self, b: Builder, path: KernelPath, kind: int) -> None:
        self.b, self.path, self.kind = b, path, kind
        self.floats, self.ints = ir.VectorType(F32, path.lanes), ir.VectorType(I32, path.lanes)
        self.bytes = ir.VectorType(I8, 4 * path.lanes)
        self.sums = ir.VectorType(I16, 2 * path.lanes) if path.dot == "pairs" else self.ints

    def _broadcast(self, address: ir.Value, kind: ir.Type) -> ir.Value:
        return self.b.bitcast(self.b.splat(self.b.read(I32, address), self.path.lanes), kind)

    def start(self, group: ir.Value) -> ir.Value:
        return self._broadcast(self.b.offset(group, GROUP + 4), self.sums)

    def inputs(self, group: ir.Value, turn: ir.Value, step: int) -> ir.Value:
        return self._broadcast(self.b.offset(group, (turn, STRIDE), 4 * step), self.bytes)

    def weights(self, columns: ir.Value, turn: ir.Value, step: int) -> ir.Value:
        b, line = self.b, 4 * GROUP
        if self.kind == INT8:
            return b.read(self.bytes, b.offset(columns, (turn, 2 * line), step * line))
        pairs = b.bitcast(
            b.lshr(b.read(self.ints, b.offset(columns, (turn, line))), every(self.ints, 4 * step)), self.bytes
        )
        offset = int(self.path.constants["weight_offset"])
        return b.add(b.and_(pairs, every(self.bytes, 15)), every(self.bytes, offset - 8))

    def add(self, sums: ir.Value, inputs: ir.Value, weights: ir.Value) -> ir.Value:
        b, lanes = self.b, self.path.lanes
        match self.path.dot:
            case "vnni":
                operands = (b.bitcast(value, self.ints) for value in (weights, inputs))
                return b.invoke(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", self.ints, sums, *operands)
            case "sdot":
                return b.invoke("llvm.aarch64.neon.sdot.v4i32.v16i8", self.ints, sums, weights, inputs)
            case "pairs":
                name = "llvm.x86.avx2.pmadd.ub.sw" if lanes == 8 else "llvm.x86.avx512.pmaddubs.w.512"
                total = b.add(sums, b.invoke(name, self.sums, weights, inputs))
                # An empty asm pins the order: LLVM otherwise reassociates the sums and spills.
                return b.asm(ir.FunctionType(self.sums, [self.sums]), "", "=v,0", [total], side_effect=True)
        return b.add(sums, self._plain_dot(inputs, weights))

    def _plain_dot(self, inputs: ir.Value, weights: ir.Value) -> ir.Value:
        """Works on the even and odd bytes of 16-bit lanes, which any vector unit can do without shuffles."""
        b, shorts = self.b, ir.VectorType(I16, 2 * self.path.lanes)

        def halves(value: ir.Value, bits: int) -> tuple[ir.Value, ir.Value]:
            shift = every(value.type, bits)
            return b.ashr(b.shl(value, shift), shift), b.ashr(value, shift)

        (x0, x1), (w0, w1) = (halves(b.bitcast(value, shorts), 8) for value in (inputs, weights))
        return b.add(*halves(b.bitcast(b.add(b.mul(x0, w0), b.mul(x1, w1)), self.ints), 16))

    def finish(self, total: ir.Value, sums: ir.Value, group: ir.Value, columns: ir.Value) -> ir.Value:
        b = self.b
        if self.path.dot == "pairs":
            name = "llvm.x86.avx2.pmadd.wd" if self.path.lanes == 8 else "llvm.x86.avx512.pmaddw.d.512"
            sums = b.invoke(name, self.ints, sums, every(self.sums, 1))
        values = b.sitofp(sums, self.floats)
        if self.kind == INT4:
            values = b.fmul(values, b.read(self.floats, b.offset(columns, GROUP * GROUP // 2)))
        scale = self._broadcast(b.offset(group, GROUP), self.floats)
        return b.invoke(f"llvm.fmuladd.v{self.path.lanes}f32", self.floats, values, scale, total)


def _define(module: ir.Module, name: str, result: ir.Type, *args: ir.Type) -> Builder:
    return Builder(ir.Function(module, ir.FunctionType(result, args), name).append_basic_block())


def _tile(module: ir.Module, path: KernelPath, kind: int, rows: int) -> ir.Function:
    b = _define(module, f"tile_{kind}_{rows}", VOID, *[I64] * 7)
    b.function.attributes.add("noinline")
    x, x_stride, panel, groups, out, ahead, pace = b.function.args
    maths = (IntegerProduct if kind in (INT8, INT4) else FloatProduct)(b, path, kind)
    vectors = path.tile_vectors(kind in (INT8, INT4), rows)
    width, steps = path.lanes * vectors, STRIDE // maths.step
    prefetches = BLOCK_BYTES[kind] * width // GROUP // (GROUP // STRIDE) // 64
    cells = list(product(range(rows), range(vectors)))
    sums, cursor = {cell: b.variable(maths.sums) for cell in cells}, b.variable(I64)
    b.store(ahead, cursor)
    with b.repeat(groups) as g, b.repeat(I64(GROUP // width)) as strip:
        group = [b.offset(x, (x_stride, r), (g, maths.group_bytes)) for r in range(rows)]
        first = b.offset(panel, (g, BLOCK_BYTES[kind]), (strip, width * maths.column_bytes))
        columns = [b.offset(first, v * path.lanes * maths.column_bytes) for v in range(vectors)]
        for r, v in cells:
            b.store(maths.start(group[r]), sums[r, v])
        with b.repeat(I64(GROUP // STRIDE)) as turn:
            for step in range(steps):
                for _ in range(step, prefetches, steps):
                    b.prefetch(b.load(cursor))
                    b.store(b.add(b.load(cursor), pace), cursor)
                weights = [maths.weights(column, turn, step) for column in columns]
                for r in range(rows):
                    inputs = maths.inputs(group[r], turn, step)
                    for v in range(vectors):
                        b.store(maths.add(b.load(sums[r, v]), inputs, weights[v]), sums[r, v])
        so_far = b.select(b.icmp_signed("==", g, I64(0)), b.ptrtoint(module.globals["zeros"], I64), out)
        for r, v in cells:
            place = ((strip, 4 * width), r * FLOAT_GROUP + 4 * v * path.lanes)
            total = b.read(maths.floats, b.offset(so_far, *place))
            b.write(maths.finish(total, b.load(sums[r, v]), group[r], columns[v]), b.offset(out, *place))
    b.ret_void()
    return b.function


def _dispatch(module: ir.Module, path: KernelPath) -> None:
    b = _define(module, "tile", VOID, *[I64] * 9)
    kind, rows, *args = b.function.args
    end = b.append_basic_block()
    switch = b.switch(b.offset(rows, (kind, TILE_ROWS)), end)
    for case_kind, case_rows in product(KINDS.values(), range(1, TILE_ROWS + 1)):
        b.position_at_end(b.append_basic_block())
        switch.add_case(I64(case_rows + case_kind * TILE_ROWS), b.block)
        b.call(_tile(module, path, case_kind, case_rows), args)
        b.branch(end)
    b.position_at_end(end)
    b.ret_void()


def _helpers(module: ir.Module, path: KernelPath, triple: str) -> None:
    group, halves = ir.VectorType(F32, GROUP), ir.VectorType(I16, GROUP)
    for name, value in path.constants.items():
        _define(module, name, F32).ret(F32(value))
    b = _define(module, "load_halves", group, I64)
    b.ret(widen_halves(b, path, b.read(halves, b.function.args[0])))
    b = _define(module, "store_halves", VOID, I64, group)
    b.write(narrow_to_halves(b, path, b.function.args[1]), b.function.args[0])
    b.ret_void()
    b = _define(module, "relax", VOID)
    b.asm(ir.FunctionType(VOID, []), "pause" if triple.startswith("x86") else "", "", [], side_effect=True)
    b.ret_void()


def path_module(path: KernelPath, triple: str) -> ir.Module:
    module = ir.Module(path.name)
    module.triple = triple
    zeros = ir.GlobalVariable(module, ir.ArrayType(I8, TILE_BYTES), "zeros")
    zeros.initializer, zeros.global_constant, zeros.align = zeros.value_type(None), True, 64
    _dispatch(module, path)
    _helpers(module, path, triple)
    return module
