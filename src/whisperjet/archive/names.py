"""Which recording gets which output name. A name stays with the recording that first had it."""

import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, count

from whisperjet.archive.locations import Local, Location
from whisperjet.archive.sources import Source
from whisperjet.archive.store import Record, Store, owner_key, spelling, stem_key
from whisperjet.transcribe.writers import WRITERS


@dataclass(frozen=True, slots=True)
class Task:
    source: Source
    stem: str
    """Its outputs' name in the folder, without the format."""
    owner: str
    """The key of its record."""


def assign_names(sources: Sequence[Source], store: Store, named: Sequence[Location] = ()) -> Iterator[Task]:
    """No two tasks share a stem, and no new output lands on a source or on one of the `named` inputs."""
    stems = dict(store.claims())
    owners = {stem: owner for owner, stem in stems.items()}
    inputs = chain(named, (source.location for source in sources))
    reserved = {path for path in map(_real, inputs) if path.rpartition(".")[2] in WRITERS}
    apart, taken = _tell_namesakes_apart(sources), set[str]()
    numbers = defaultdict[str, Iterator[int]](lambda: count(2))

    def is_free(record: Record | None, stem: str) -> bool:
        written = record.outputs if record and record.stem == stem else {}  # As when `*` takes in its transcript.
        outputs = (_real(store.folder / f"{stem}.{format}") for format in WRITERS if format not in written)
        return stem_key(stem) not in taken and not (reserved and reserved.intersection(outputs))

    for source in sources:
        own = owner_key(source)
        record = store.read_record(own, stems[own]) if own in stems else None
        wanted = apart.get(source) or (_bare(_full(source)), _full(source))
        candidates = chain([record.stem] if record else [], wanted, _numbered(wanted[-1], numbers))
        for stem in filter(partial(is_free, record), candidates):
            owner = owners.get(key := stem_key(stem), own)
            if owner == own or _has_moved(source, store, owner, key):
                taken.add(key)
                yield Task(source, stem, owner)
                break


def _numbered(stem: str, numbers: dict[str, Iterator[int]]) -> Iterator[str]:
    """The count goes on from where the last namesake left it."""
    yield from (f"{stem}-{number}" for number in numbers[spelling(stem)])


def _tell_namesakes_apart(sources: Sequence[Source]) -> dict[Source, tuple[str, ...]]:
    """Sources with one stem keep the folders in which they differ, and if need be their extensions."""
    counts = Counter(spelling(_bare(_full(source))) for source in sources)
    groups = defaultdict(list)
    for source in sources:
        if counts[stem := spelling(_bare(_full(source)))] > 1:
            groups[stem].append(source)
    names: dict[Source, tuple[str, ...]] = {}
    for group in groups.values():
        roots = [_root(source) for source in group]
        shared = len(os.path.commonprefix(roots))  # noqa: RUF071 (these are lists of parts)
        full = ["/".join([*root[shared:], _full(source)]) for root, source in zip(roots, group, strict=True)]
        distinct = len({spelling(_bare(name)) for name in full}) == len(full)
        names |= {each: (_bare(name), name) if distinct else (name,) for each, name in zip(group, full, strict=True)}
    return names


def _has_moved(source: Source, store: Store, owner: str, stem: str) -> bool:
    """Whether `source` is this stem's recording, reached by another way or gone from where it was."""
    record = store.read_record(owner, stem)
    if not (record and record.path and (record.name, record.stamp) == (source.name, source.stamp)):
        return False
    return not os.path.exists(record.path) or os.path.realpath(record.path) == os.path.realpath(source.location.path)


def _full(source: Source) -> str:
    return posixpath.join(source.branch, source.name)


def _bare(name: str) -> str:
    return posixpath.splitext(name)[0]


def _root(source: Source) -> list[str]:
    """The folders above those that the source's name mirrors, as far as they are safe in a name."""
    parts = source.location.path.replace("\\", "/").split("/")[: -1 - _full(source).count("/")]
    return [part for part in parts if part and not part.startswith(".") and ":" not in part]


def _real(location: Location) -> str:
    return spelling(os.path.realpath(location.path) if isinstance(location, Local) else location.address)
