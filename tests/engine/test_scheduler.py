from concurrent.futures import CancelledError
from dataclasses import replace

import numpy as np
import pytest
from paged_fake import N_TEXT_CTX, VOCABULARY, PagedFake

from whisperjet import OptionError, Timings, WhisperjetError
from whisperjet.engine.engine import Engine
from whisperjet.engine.jobs import Features, Job, Load
from whisperjet.engine.rules import Rules
from whisperjet.engine.runner import Capacity
from whisperjet.engine.scheduler import Scheduler
from whisperjet.engine.search import BeamSearch, Greedy, Request, Sampling, loop_start
from whisperjet.folding import unpadded

ROOMY = Capacity(positions=4096, pages=400, page_size=4, rows=256, windows=16, encode_positions=1000)


def script(seed, content=None):
    """One or two windows, each with up to two searches of random kinds."""
    random, found = np.random.default_rng(seed), []
    for _ in range(random.integers(1, 3)):
        width, prompt = (
            int(random.integers(1, 5)),
            [*random.integers(0, 12, random.integers(9)).tolist(), VOCABULARY.sot],
        )
        request = Request(prompt, Rules(VOCABULARY, (3,), bool(random.integers(2))), int(random.integers(1, 20)))
        fold = unpadded(int(random.integers(1, 300)))
        yield Load(Features(seed if content is None else content, fold), width, len(prompt) + request.max_tokens)
        searches = [Greedy(request), BeamSearch(request, width, 1.5), Sampling(request, 0.7, width, seed)]
        for index in random.permutation(3)[: random.integers(1, 3)]:
            yield searches[index]
            found.append(searches[index].best())
    return found


def window(length):
    """Seven steps."""
    yield Load(Features(1, unpadded(length)), 1, 8)
    yield Greedy(Request([VOCABULARY.sot], Rules(VOCABULARY, (VOCABULARY.eot,), False), 7))


def under_way(scheduler):
    scheduler.add(job := Job(window(10), Timings()))
    for _ in range(4):
        scheduler.tick()
    assert scheduler.pages.used
    return job.future


def drain(scheduler):
    for _ in range(20_000):
        if not scheduler.busy:
            return
        scheduler.tick()
    raise AssertionError("a job starved")


def start(scheduler, *args):
    scheduler.add(job := Job(script(*args), Timings()))
    return job.future


def alone(seed):
    scheduler = Scheduler(PagedFake(ROOMY), N_TEXT_CTX)
    future = start(scheduler, seed)
    drain(scheduler)
    return future.result(0)


def assert_empty(scheduler):
    assert (scheduler.pages.used, len(scheduler.cross), scheduler._unreserved) == (0, 0, scheduler.capacity.pages)
    assert not scheduler.pages.blocks.any()


@pytest.mark.parametrize("seed", range(12))
def test_random_traffic_on_a_tight_budget_changes_no_result_and_leaks_nothing(seed):
    random = np.random.default_rng(seed)
    size = (4, 3, N_TEXT_CTX)[seed % 3]
    pages = int(4 * -(-28 // size) * random.uniform(1, 3))
    capacity = Capacity(
        64 * int(random.integers(5, 16)), pages, size, int(random.integers(9, 30)), 6, 300, seed % 2 == 0
    )
    scheduler, futures = Scheduler(PagedFake(capacity), N_TEXT_CTX, static=seed % 5 == 0), {}
    for job in range(100 * seed, 100 * seed + 16):
        futures[job] = start(scheduler, job)
        for _ in range(random.integers(12)):
            scheduler.tick()
        if random.random() < 0.3:
            scheduler.cancellations = futures[int(random.choice(list(futures)))].cancel() or scheduler.cancellations
    drain(scheduler)
    assert_empty(scheduler)
    finished = {job: future.result(0) for job, future in futures.items() if not future.cancelled()}
    assert len(finished) >= 6
    assert finished == {job: alone(job) for job in finished}


def test_a_large_window_is_not_overtaken_by_an_endless_stream_of_small_ones():
    scheduler = Scheduler(PagedFake(replace(ROOMY, positions=256)), N_TEXT_CTX)
    large = Job(window(256), Timings())
    for tick in range(60):
        scheduler.add(large if tick == 5 else Job(window(10), Timings()))
        scheduler.tick()
    assert large.future.done()


def test_cancelling_frees_the_window_at_the_next_tick():
    scheduler = Scheduler(PagedFake(ROOMY), N_TEXT_CTX)
    scheduler.cancellations = under_way(scheduler).cancel()
    scheduler.tick()
    assert_empty(scheduler)


@pytest.mark.parametrize(("static", "joined"), [(False, 2), (True, 1)])
def test_a_late_window_joins_the_batch_unless_batches_are_static(static, joined):
    scheduler = Scheduler(runner := PagedFake(ROOMY), N_TEXT_CTX, static=static)
    under_way(scheduler)
    start(scheduler, 2)
    drain(scheduler)
    assert runner.widest == joined


def test_a_window_that_can_never_fit_is_refused():
    scheduler = Scheduler(PagedFake(replace(ROOMY, pages=1)), N_TEXT_CTX)
    with pytest.raises(OptionError, match="memory is too small"):
        start(scheduler, 1).result(0)


def test_the_engine_outlives_a_failure_and_refuses_work_once_closed():
    engine = Engine(PagedFake(ROOMY), N_TEXT_CTX)
    with pytest.raises(MemoryError):
        engine.submit(script(1, content=-1)).result(10)
    assert engine.submit(script(2)).result(10) == alone(2)
    pending = [engine.submit(script(seed)) for seed in range(50)]
    engine.close()
    assert all(future.done() for future in pending)
    assert_empty(engine.scheduler)
    with pytest.raises((WhisperjetError, CancelledError), match="closed"):
        engine.submit(script(3))


def test_a_loop_is_found_whatever_timestamps_lie_between_its_repeats():
    times, phrase = range(100, 200), list(range(10, 22))
    looping = [1, 2, 3] + [token for repeat in range(4) for token in (100 + repeat, *phrase)]
    assert loop_start(looping, times) == 3 + 13 + 1
    assert loop_start(looping[:-13], times) is None
    assert loop_start([5] * 39, times) is None
    assert loop_start([7] + [5] * 40, times) == 2


@pytest.mark.parametrize("urgent", [False, True])
def test_a_short_request_overtakes_the_windows_of_a_long_one(urgent):
    scheduler = Scheduler(PagedFake(replace(ROOMY, encode_positions=10)), N_TEXT_CTX)
    long = [Job(window(10), Timings(), flow="long") for _ in range(40)]
    for job in long:
        scheduler.add(job)
    scheduler.tick()
    scheduler.add(short := Job(window(10), Timings(), urgent, "short"))
    while not short.future.done():
        scheduler.tick()
    assert scheduler.waiting >= 38
    drain(scheduler)
    assert all(job.future.done() for job in long)
    assert_empty(scheduler)


def test_a_long_request_leaves_room_in_the_cache_for_a_newcomer():
    scheduler = Scheduler(PagedFake(replace(ROOMY, positions=256, spare=64)), N_TEXT_CTX)
    for _ in range(9):
        scheduler.add(Job(window(64), Timings(), flow="long"))
    for _ in range(5):
        scheduler.tick()
    assert scheduler.in_flight == 3
    scheduler.add(Job(window(64), Timings(), flow="short"))
    scheduler.tick()
    assert scheduler.in_flight == 4
