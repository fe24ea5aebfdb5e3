"""The network's operations, recorded as a program for the kernels.

The network is traced once. A step is then a single call without the GIL, whatever the number of layers.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from whisperjet.backends.cpu.layout import (
    FLOAT32,
    FLOAT_GROUP,
    GROUP,
    INT4,
    INT8,
    PACKED_GROUP,
    Gather,
    Linear,
    Norm,
    Output,
    Table,
)
from whisperjet.backends.cpu.pool import HUGE_PAGE, Pool, allocate, assemble
from whisperjet.backends.cpu.weights import Packer, Panels, Rows
from whisperjet.checkpoint import Checkpoint
from whisperjet.engine.runner import Observer

DEEP_ENCODER = 24
DELICATE = tuple(f"encoder.blocks.{layer}.mlp.fc2" for layer in range(3))
"""In deep encoders these take 16-bit inputs, as two terms: eight bits make turbo diverge ten times as far."""


class Count:
    """A number of rows that kernels read when they run."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._cell = np.zeros(1, np.int64)
        self.address = self._cell.ctypes.data
        self._parts: dict[int, Count] = {}

    def get(self) -> int:
        return int(self._cell[0])

    def set(self, value: int) -> None:
        if value > self.limit:
            raise ValueError(f"{value} rows don't fit in a program recorded for {self.limit}")
        self._cell[0] = value
        for divisor, part in self._parts.items():
            part.set(value // divisor)

    def divided(self, divisor: int) -> "Count":
        return self._parts.setdefault(divisor, Count(self.limit // divisor))


@dataclass(eq=False)
class Value:
    """Rows in memory. An instruction writes its result only in the forms that later ones turn out to ask for."""

    role: str
    """Values with one role share a buffer: a layer reuses those of the layer before."""
    rows: Count
    width: int
    out: Output = field(default_factory=Output)
    array: Any = None
    """Its floats as [rows, groups, 64], or an input as it was declared."""

    def fill(self, rows: np.ndarray) -> None:
        self.rows.set(len(rows))
        self.array[: len(rows)] = rows.reshape(len(rows), self.width)


class Program:
    """`network.Ops`, apart from attention."""

    def __init__(self, checkpoint: Checkpoint, pool: Pool, packer: Packer) -> None:
        self.checkpoint, self.packer, self._pool = checkpoint, packer, pool
        self._recorded: list[tuple[Any, Value | None]] = []
        self._marks: list[tuple[int, str, Value]] = []
        self._buffers: dict[tuple[str, str], np.ndarray] = {}
        self._kept: list[np.ndarray] = []
        self._tables: dict[str, Rows] = {}
        self._table = assemble([])

    def input(self, rows: Count, width: int, dtype: Any = np.float32) -> Value:
        array = self._buffer(f"input{len(self._buffers)}", "", rows.limit, 4 * width).view(dtype)
        return Value("input", rows, width, Output(array.ctypes.data, 4 * width, FLOAT_GROUP), array)

    def conv(self, name: str, x: Value, stride: int) -> Value:
        """A linear layer whose input rows overlap."""
        panels = self.packer.pack(self.checkpoint.matrix(name))
        address, row_bytes = self._operand(x, panels.kind)
        out = Value(name, x.rows.divided(stride), panels.n_panels * GROUP)
        return self._linear(panels, self._vector(f"{name}.bias"), address - row_bytes, stride * row_bytes, out, True)

    def linear(self, name: str, x: Value, gelu: bool = False, residual: Value | None = None) -> Value:
        panels = self.packer.pack(self.checkpoint.matrix(name))
        if name in DELICATE and self.checkpoint.dims.n_encoder_layers >= DEEP_ENCODER and panels.kind in (INT8, INT4):
            residual = self.multiply(name, panels, self._remainder(x), residual=residual)
        return self.multiply(name, panels, x, self._vector(f"{name}.bias"), gelu, residual)

    def multiply(
        self, name: str, panels: Panels, x: Value, bias: int = 0, gelu: bool = False, residual: Value | None = None
    ) -> Value:
        out = self._result(name, x.rows, panels.n_panels * GROUP, residual)
        bias = bias or self.keep(allocate(out.width, np.float32))
        return self._linear(panels, bias, *self._operand(x, panels.kind), out, gelu, residual is not None)

    def norm(self, name: str, x: Value) -> Value:
        weight, bias = self._vector(f"{name}.weight"), self._vector(f"{name}.bias")
        instruction = Norm(x.rows.address, self.floats(x), x.width // GROUP, weight, bias)
        return self.record(instruction, Value("norm", x.rows, x.width))

    def gather(self, x: Value, rows: Value) -> Value:
        table = Table(FLOAT32, self.floats(x), 0, x.width // GROUP)
        return self.record(Gather(rows.rows.address, rows.out.floats, table, 0), Value("gather", rows.rows, x.width))

    def copy(self, x: Value) -> Value:
        """Makes an input into a result, which can be packed."""
        order = self.input(x.rows, 1, np.int32)
        order.array[:, 0] = np.arange(x.rows.limit)
        return self.gather(x, order)

    def lookup(self, name: str, rows: Value, residual: Value | None = None) -> Value:
        table = self.table(name)
        out = self._result(name, rows.rows, table.groups * GROUP, residual)
        return self.record(Gather(rows.rows.address, rows.out.floats, table, residual is not None), out)

    def mark(self, name: str, x: Value) -> None:
        self._marks.append((len(self._recorded), name, x))

    def table(self, name: str) -> Table:
        if name not in self._tables:
            self._tables[name] = Rows(self.checkpoint.matrix(name))
        return self._tables[name].table

    def keep(self, array: np.ndarray) -> int:
        """The address of an array that now lives as long as the program."""
        self._kept.append(array)
        return array.ctypes.data

    def record(self, instruction: Any, out: Any = None) -> Any:
        self._recorded.append((instruction, out))
        return out

    def floats(self, x: Value) -> int:
        """Has `x` written as [row][width], and returns its address."""
        if not x.out.floats:
            x.array = self._buffer(x.role, "floats", x.rows.limit, 4 * x.width).view(np.float32)
            x.out = x.out._replace(floats=x.array.ctypes.data, row_stride=4 * x.width, group_stride=FLOAT_GROUP)
        return x.out.floats

    def by_head(self, x: Value) -> tuple[int, int]:
        """Has `x` written as [head][row][64], and returns its address and the bytes between heads."""
        rows = x.rows.limit | 1  # an odd stride spreads the heads over the cache's sets
        heads = self._buffer(x.role, "heads", x.width // GROUP, rows * FLOAT_GROUP)
        x.array = heads.view(np.float32).reshape(len(heads), rows, GROUP).transpose(1, 0, 2)
        x.out = x.out._replace(floats=heads.ctypes.data, row_stride=FLOAT_GROUP, group_stride=rows * FLOAT_GROUP)
        return x.out.floats, x.out.group_stride

    def finish(self) -> None:
        self._table = assemble([op if out is None else op._replace(out=out.out) for op, out in self._recorded])

    def run(self, observe: Observer | None = None) -> None:
        if observe is None:
            self._pool.run(self._table)
        else:
            for name, x in self.slices():
                observe(name, x.array[: x.rows.get()].reshape(-1, x.width).copy())

    def slices(self) -> Iterator[tuple[str, Value]]:
        """Runs the program, pausing at each mark."""
        start = 0
        for stop, name, x in self._marks:
            self._pool.run(self._table[start:stop])
            start = stop
            yield name, x
        self._pool.run(self._table[start:])

    def _linear(
        self, panels: Panels, bias: int, x: int, stride: int, out: Value, gelu: bool, add: bool = False
    ) -> Value:
        weights = (self.keep(panels.blocks), panels.n_panels, self.keep(panels.scales))
        return self.record(
            Linear(out.rows.address, x, stride, panels.groups, panels.kind, *weights, bias, gelu, add), out
        )

    def _result(self, name: str, rows: Count, width: int, residual: Value | None) -> Value:
        if residual is None:
            return Value(re.sub(r"blocks\.\d+", "", name), rows, width)
        self.floats(residual)
        return Value(residual.role, rows, width, residual.out, residual.array)

    def _operand(self, x: Value, kind: int) -> tuple[int, int]:
        """The address and row size of `x`, in the form that weights of this kind multiply."""
        if kind not in (INT8, INT4):
            return self.floats(x), 4 * x.width
        if not x.out.packed:
            stride = x.width // GROUP * PACKED_GROUP
            packed = self._buffer(x.role, "packed", x.rows.limit, stride)
            x.out = x.out._replace(packed=packed.ctypes.data, packed_stride=stride)
        return x.out.packed, x.out.packed_stride

    def _remainder(self, x: Value) -> Value:
        rest = Value("remainder", x.rows, x.width)
        x.out = x.out._replace(remainder=self._operand(rest, INT8)[0])
        return rest

    def _vector(self, name: str) -> int:
        return self.keep(np.array(self.checkpoint.vector(name), np.float32))

    def _buffer(self, role: str, form: str, rows: int, row_bytes: int) -> np.ndarray:
        """Zeros lie before and after it, for a convolution to read."""
        if (role, form) not in self._buffers:
            margin, size = -(-min(row_bytes, 1 << 15) // 64) * 64 + FLOAT_GROUP, rows * row_bytes
            whole = allocate(size + 2 * margin, huge=(rows >= 1000 and size >= HUGE_PAGE) or form == "heads")
            self._buffers[role, form] = whole[margin : margin + size].reshape(rows, row_bytes)
        return self._buffers[role, form]
