"""Runs a program on many threads without returning to Python.

The leader publishes one instruction at a time as a ticket, which holds the number of tasks and how many are taken.
Any thread may take one, so a worker that is asleep or has lost its core delays nothing that it has not begun. Each
starts on its own share of the tasks, so that rows stay in one core's cache from one instruction to the next.
"""

from whisperjet.backends.cpu.kernels.attention import attend, attend_tasks, store_heads
from whisperjet.backends.cpu.kernels.paged import attend_self, store_self
from whisperjet.backends.cpu.kernels.rows import gather, linear, linear_tasks, norm, row_tasks
from whisperjet.backends.cpu.kernels.select import select
from whisperjet.backends.cpu.kernels.simd import acquire, call_c, exchange, fetch_add, fields, kernel, relax, words
from whisperjet.backends.cpu.kernels.weights import pack_tasks, pack_weights
from whisperjet.backends.cpu.layout import (
    ACTIVE,
    CLAIMS,
    CURRENT,
    DONE,
    INSTRUCTION_WORDS,
    OPCODES,
    RUNNING,
    SCRATCH,
    SCRATCH_BYTES,
    SLEEP,
    THREADS,
    TICKET,
    TURN,
    Attend,
    AttendSelf,
    Gather,
    Linear,
    Norm,
    Pack,
    Select,
    StoreHeads,
    StoreSelf,
)

PACK, LINEAR, NORM, GATHER, STORE_HEADS, ATTEND, STORE_SELF, ATTEND_SELF, SELECT = range(len(OPCODES))
SPINS = 20_000
"""Polls, about half a millisecond's worth, before a waiting thread starts to nap and lets another have its core."""
NAPS = 50
"""Naps before an idle worker goes back to Python, to sleep until it is woken. It never leaves in mid-program."""


@kernel
def _count_tasks(instruction: int, threads: int) -> int:
    opcode, rows, at = words(instruction)[0], words(instruction)[1], instruction + 8
    if opcode == PACK:
        return pack_tasks(fields(Pack, at), threads)
    if opcode == LINEAR:
        return linear_tasks(fields(Linear, at), threads)
    if opcode == STORE_HEADS:
        return 2 * fields(StoreHeads, at).heads.n_head
    if opcode == ATTEND:
        return attend_tasks(fields(Attend, at), threads)
    if opcode == ATTEND_SELF:
        return threads * min(words(rows)[0], 2)
    if opcode == SELECT:
        return words(rows)[0]
    return row_tasks(rows, threads)


@kernel
def _do(instruction: int, task: int, tasks: int, scratch: int) -> None:
    opcode, at = words(instruction)[0], instruction + 8
    if opcode == PACK:
        pack_weights(fields(Pack, at), task, tasks, scratch)
    elif opcode == LINEAR:
        linear(fields(Linear, at), task, tasks, scratch)
    elif opcode == NORM:
        norm(fields(Norm, at), task, tasks)
    elif opcode == GATHER:
        gather(fields(Gather, at), task, tasks)
    elif opcode == STORE_HEADS:
        store_heads(fields(StoreHeads, at), task, scratch)
    elif opcode == ATTEND:
        attend(fields(Attend, at), task, tasks, scratch)
    elif opcode == STORE_SELF:
        store_self(fields(StoreSelf, at), task, tasks)
    elif opcode == ATTEND_SELF:
        attend_self(fields(AttendSelf, at), task, tasks, scratch)
    else:
        select(fields(Select, at), task, scratch)


@kernel
def _unclaimed(ticket: int) -> bool:
    return ticket & 0xFFFFFFFF < ticket >> 32


@kernel
def _wait(control: int, polls: int) -> None:
    if polls < SPINS:
        relax()
    else:
        call_c(words(control)[SLEEP], 1)


@kernel
def _claim(claims: int, turn: int, task: int, tasks: int) -> int:
    """The first task from this one on, wrapping round, that nobody has claimed in this turn. A ticket ensures one."""
    while acquire(claims + 8 * (task % tasks)) == turn or exchange(claims + 8 * (task % tasks), turn) == turn:
        task += 1
    return task % tasks


def run(control: int, thread: int, instruction: int, count: int) -> None:
    """Thread 0 leads `count` instructions, and returns when they are done. Others help, and return when idle."""
    scratch = words(control)[SCRATCH] + thread * SCRATCH_BYTES
    end, published, polls = instruction + 8 * INSTRUCTION_WORDS * count, 0, 0
    turn = task = 0
    while thread == 0 or polls < SPINS + NAPS or acquire(control + 8 * RUNNING):
        if thread >= acquire(control + 8 * ACTIVE):
            _wait(control, SPINS)
            polls += SPINS // NAPS  # so that a core which stays lent is not polled for ever
        elif _unclaimed(acquire(control + 8 * TICKET)):
            ticket, polls = fetch_add(control + 8 * TICKET, 1), 0
            if _unclaimed(ticket):
                tasks, before, turn = ticket >> 32, turn, words(control)[TURN]
                task = task + 1 if turn == before else tasks * thread // words(control)[THREADS]
                task = _claim(words(control)[CLAIMS], turn, task, tasks)
                _do(words(control)[CURRENT], task, tasks, scratch)
                fetch_add(control + 8 * DONE, 1)
        elif thread or acquire(control + 8 * DONE) < published:
            _wait(control, polls)
            polls += 1
        elif instruction == end:
            return
        else:
            published = _count_tasks(instruction, words(control)[THREADS])
            words(control)[CURRENT], words(control)[DONE] = instruction, 0
            words(control)[TURN] += 1
            exchange(control + 8 * TICKET, published << 32)
            instruction += 8 * INSTRUCTION_WORDS
