"""A job on Ray Data. Ray schedules the batches, carries them and retries them."""

import logging
import math
import os
import pickle
import socket
import statistics
import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import whisperjet
from whisperjet.archive.connection import ClusterError, checked_address, connected
from whisperjet.archive.job import Job, Outcome
from whisperjet.archive.names import Task
from whisperjet.archive.recipe import Keywords, recipe_of
from whisperjet.errors import ModelError, OptionError, WhisperjetError

CALLS = 3
"""The batches that an engine works on at once, so that its own batch stays full while one ends and the next arrives."""
CPU_BATCH, GPU_BATCH = (64, 32 << 20), (256, 256 << 20)
"""The most files and bytes in a batch."""
RESTARTS = 2
"""How often Ray restarts a worker. After that it drops the worker's batches, and starts another."""
LOST_WORKERS = 5
"""How many workers' batches Ray drops before it ends the job."""
LOST = "its Ray worker kept dying, from this file, another in its batches, or lack of memory"


class Cluster:
    def __init__(self, address: str) -> None:
        self._address, self._stack = checked_address(address), ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(connected(self._address))
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def place(self, loading: Keywords) -> Keywords:
        """The keywords with which each worker loads its engine."""
        import ray

        from whisperjet.checkpoint.location import locate

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        placed, self._engines, self._resources = plan_engines(nodes, loading)
        if isinstance(path := locate(loading["model"], loading.get("revision")), Path):
            placed["model"] = path
        if loading.get("cache_dir"):
            placed["cache_dir"] = os.path.abspath(os.path.expanduser(loading["cache_dir"]))
        return placed

    def work(self, job: Job, loading: Keywords, tasks: list[Task], marker: str) -> Generator[Outcome, None, None]:
        import ray.data
        from ray.exceptions import RayError

        limits = GPU_BATCH if "num_gpus" in self._resources else CPU_BATCH
        rows = [{"tasks": pickle.dumps(batch)} for batch in batches(tasks, self._engines, *limits)]
        engines = min(self._engines, len(rows))
        calls = min(CALLS, math.ceil(len(rows) / engines))  # The first engine to be ready must not take a whole job.
        dataset: Any = ray.data.from_items(rows, override_num_blocks=len(rows))
        dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False
        dataset.context.execution_no_progress_timeout_s = -1  # One recording may take hours.
        dataset.context.max_errored_blocks = LOST_WORKERS * calls
        logger = logging.getLogger("ray.data")
        self._stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        # Ray has no other way to bound restarts. The `ray` extra asks for a version that has this one.
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated", module=__name__)
        dataset = dataset.map_batches(
            Worker,
            fn_constructor_args=(job, loading, marker),
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(
                size=engines,
                max_tasks_in_flight_per_actor=calls,
                max_concurrent_calls_per_actor=calls,
                enable_true_multi_threading=True,
            ),
            max_restarts=RESTARTS,
            **self._resources,
        )
        unheard = {task.stem: task for task in tasks}
        try:
            for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                for outcome in _unpack(table, "outcomes"):
                    if isinstance(outcome, WhisperjetError):
                        raise outcome
                    unheard.pop(outcome.task.stem, None)
                    yield outcome
        except RayError as error:
            raise ClusterError(f"Ray gave up: {str(error).strip().splitlines()[-1]}") from error
        for task in unheard.values():
            yield job.settle(task) or Outcome(task, "failed", LOST)


class Worker:
    """One engine. Ray calls it from several threads, whose windows share its batch."""

    def __init__(self, job: Job, loading: Keywords, marker: str) -> None:
        self._job, self._error = job, None
        try:
            self._model = _load(job, loading, marker)
        except (WhisperjetError, OSError) as error:  # As a result it reaches the driver whole, and is not retried.
            self._error = _from_here(error)

    def __call__(self, table: Any) -> dict[str, list[bytes]]:
        outcomes: list[Outcome | ClusterError] = []
        try:
            outcomes += [self._error] if self._error else self._job.work(self._model, _unpack(table, "tasks"))
        except Exception as error:  # Ray would drop the batch, and the cause with it.
            outcomes.append(_from_here(error))
        return {"outcomes": [pickle.dumps(outcomes)]}


def plan_engines(nodes: Sequence[dict[str, float]], loading: Keywords) -> tuple[Keywords, int, Keywords]:
    """One engine for each GPU, or else for each node. Returns their keywords, their number and what each reserves."""
    device, gpus = loading.get("device"), int(sum(node.get("GPU", 0) for node in nodes))
    if device not in (None, "cpu", "cuda"):
        raise OptionError(f"Ray hands out the GPUs, so device must be cpu or cuda, not {device!r}")
    if device == "cuda" or (device is None and gpus and loading.get("backend") != "numba"):
        if not gpus:
            raise ClusterError("the Ray cluster has no GPU")
        return loading | {"device": "cuda"}, gpus, {"num_gpus": 1, "num_cpus": 0}
    cores = [count for node in nodes if (count := int(node.get("CPU", 0)))]
    threads = loading.get("threads") or statistics.median_high(cores or [1])
    if not (engines := sum(count // threads for count in cores)):
        raise ClusterError(f"no node of the Ray cluster has {threads} CPU{'s' * (threads > 1)}")
    return loading | {"device": "cpu", "threads": threads}, engines, {"num_cpus": threads}


def batches(tasks: Sequence[Task], engines: int, most_files: int, most_bytes: int) -> Iterator[list[Task]]:
    """They shrink towards the end, so that the engines finish together and a small job reaches them all."""
    left = sum(task.source.stamp.size for task in tasks)
    batch, size = list[Task](), 0
    for task in tasks:
        if batch and (
            len(batch) == most_files or size + task.source.stamp.size > min(most_bytes, left / (CALLS * engines))
        ):
            yield batch
            batch, size, left = [], 0, left - size
        batch.append(task)
        size += task.source.stamp.size
    yield batch


def _load(job: Job, loading: Keywords, marker: str) -> "whisperjet.Model":
    model = loading["model"]
    if job.store.read(marker) is None:
        raise ClusterError(
            f"the output folder {job.store.folder} is not the driver's; use storage that all nodes share"
        )
    if isinstance(model, Path) and not model.exists():
        raise ModelError(f"the model {model} doesn't exist; put it on every node, or name a Hugging Face model")
    if recipe_of(loading, job.options) != job.recipe:
        raise ModelError(f"the weights of {model} differ from the driver's")
    return whisperjet.load(**loading)


def _from_here(error: Exception) -> ClusterError:
    return ClusterError(f"on the Ray worker {socket.gethostname()}, {str(error) or type(error).__name__}")


def _unpack(table: Any, column: str) -> list[Any]:
    return [item for data in table[column].to_pylist() for item in pickle.loads(data)]
