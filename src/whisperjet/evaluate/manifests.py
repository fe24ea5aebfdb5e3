"""JSON Lines and CSV manifests, as programs and spreadsheets save them."""

import csv
import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from whisperjet.audio.files import MEDIA_SUFFIXES
from whisperjet.evaluate.utterance import DatasetError, Utterance, checked_span, read_text

# The accepted names of each column, best first.
AUDIO = ("audio", "audio_filepath", "audio_path", "audio_file", "path", "file", "file_name", "filename", "wav")
TEXT = ("text", "sentence", "transcript", "transcription", "reference", "normalized_text")
ID = ("id", "utt_id", "utterance_id")

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
LIST_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".txt", ".lst", ".list")

Row = tuple[int, dict[str, Any]]
"""A line number, and the values by column."""


def read_json_lines(path: Path) -> list[Utterance]:
    return [_utterance(path, *row) for row in _json_rows(path)]


def read_table(path: Path) -> list[Utterance]:
    lines = _lines(path)
    if not (header := _find_header(path, lines, (AUDIO, TEXT))):
        raise DatasetError(f"{path} has no header row with an 'audio' and a 'text' column")
    return [_utterance(path, *row) for row in _table_rows(path, lines, *header)]


def read_file_list(path: Path, suffix: str) -> list[str]:
    """The recordings that a manifest names. It needs no transcripts, and may be a plain list with one on each line."""
    if suffix.lower() in JSON_SUFFIXES:
        rows = _json_rows(path)
    elif header := _find_header(path, lines := _lines(path), (AUDIO,)):
        rows = _table_rows(path, lines, *header)
    else:
        rows = _plain_rows(path, lines)
    if not (names := [_audio(row, f"{path}, line {number}") for number, row in rows]):
        raise DatasetError(f"{path} names no recordings")
    return names


def column_key(name: str) -> str:
    """`Audio Path`, `audio-path` and `audioPath` are one column."""
    return re.sub(r"[\W_]", "", name).casefold()


def find_column(names: Iterable[str], accepted: tuple[str, ...]) -> str | None:
    by_key = {column_key(name): name for name in names}
    return next((by_key[key] for key in map(column_key, accepted) if key in by_key), None)


def _json_rows(path: Path) -> Iterator[Row]:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise DatasetError(f"{path}, line {number}: not a JSON object; a manifest holds one on each line")
        yield number, row


def _lines(path: Path) -> list[str]:
    return [line.rstrip(" \n") + "\n" for line in read_text(path).split("\n")]


def _plain_rows(path: Path, lines: list[str]) -> Iterator[Row]:
    """Spreadsheets and "Copy as path" put names in quotes."""
    names = [line.strip() for line in lines]
    names = [name[1:-1].replace('""', '"') if re.fullmatch('".*"', name) else name for name in names]
    listed = [(number, name) for number, name in enumerate(names, 1) if name and not name.startswith("# ")]
    if listed and not any(
        PureWindowsPath(name.partition("?")[0]).suffix.lower() in MEDIA_SUFFIXES for _, name in listed
    ):
        raise DatasetError(f"{path} is not a list of recordings, and has no header row with an 'audio' column")
    return ((number, {"audio": name}) for number, name in listed)


def _table_rows(path: Path, lines: list[str], at: int, delimiter: str, header: list[str]) -> Iterator[Row]:
    width = max(column for column, name in enumerate(header, 1) if name)
    for number, cells in _records(path, lines[at + 1 :], delimiter, at + 1):
        cells = [cell.strip() for cell in cells]
        if not any(cells) or cells == header:
            continue
        if any(cells[width:]):
            raise DatasetError(f"{path}, line {number}: more cells than columns; quote text that holds {delimiter!r}")
        yield number, dict(zip(header, cells, strict=False))


def _find_header(path: Path, lines: list[str], needed: Iterable[tuple[str, ...]]) -> tuple[int, str, list[str]] | None:
    """The first line that names the needed columns, below any titles. It also settles the delimiter."""
    for at, line in enumerate(lines[:50]):
        for delimiter in sorted(",;\t|", key=lambda each: each not in line):
            header = [cell.strip() for cell in next(csv.reader([line[:10_000]], delimiter=delimiter), [])]
            found = [find_column(header, accepted) or "" for accepted in needed]
            if all(found):
                keys = [column_key(name) for name in header]
                for name in found:
                    if keys.count(column_key(name)) > 1:
                        raise DatasetError(f"{path}, line {at + 1}: two columns are named {name!r}")
                return at, delimiter, header
    return None


def _records(path: Path, lines: list[str], delimiter: str, skipped: int) -> list[tuple[int, list[str]]]:
    """Spreadsheets quote their cells. Corpora with tabs or bars don't, and their sentences may open with a quote."""
    csv.field_size_limit(2**31 - 1)
    unquoted = delimiter in "\t|"
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        records = [(skipped + reader.line_num, cells) for cells in reader]
        if not (unquoted and any("\n" in cell and delimiter in cell for _, cells in records for cell in cells)):
            return records
    except csv.Error as error:
        if not unquoted:
            raise DatasetError(f"{path}, line {skipped + reader.line_num}: a misplaced quote ({error})") from None
    return [(number, line.split(delimiter)) for number, line in enumerate(lines, skipped + 1)]


def _utterance(path: Path, line: int, row: dict[str, Any]) -> Utterance:
    where = f"{path}, line {line}"
    audio, text = _audio(row, where), _value(row, TEXT)
    if not isinstance(text, str | int | float):
        raise DatasetError(f"{where}: there is no transcript under 'text'")
    span = _span(row, where)
    name = _value(row, ID)
    if name in (None, ""):
        name = PureWindowsPath(audio).stem + (f"-{span[0]:g}" if span else "")
    return Utterance(str(name).strip(), str(text), path.parent / audio, span)


def _audio(row: dict[str, Any], where: str) -> str:
    audio = _value(row, AUDIO)
    if not (isinstance(audio, str) and audio.strip()):
        raise DatasetError(f"{where}: no file is named under 'audio'")
    return audio.strip().replace("\\", "/")


def _span(row: dict[str, Any], where: str) -> tuple[float, float] | None:
    """`start` or `offset`, with `end` or `duration`. A duration alone only describes the file."""
    start = _seconds(_value(row, ("start", "offset", "start_time")), where)
    end = _seconds(_value(row, ("end", "end_time")), where)
    if start is None:
        if end is not None:
            raise DatasetError(f"{where}: there is an end but no start")
        return None
    if end is None:
        end = start + (_seconds(_value(row, ("duration",)), where) or math.inf)
    return checked_span(start, end, where)


def _seconds(value: Any, where: str) -> float | None:
    if value in (None, ""):
        return None
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", str(value)):
        raise DatasetError(f"{where}: the comma in {value!r} could mark decimals or thousands; write seconds as 1.5")
    try:
        return float(str(value).replace(",", "."))
    except ValueError:
        raise DatasetError(f"{where}: {value!r} is not a number of seconds") from None


def _value(row: dict[str, Any], accepted: tuple[str, ...]) -> Any:
    name = find_column(row, accepted)
    return None if name is None else row[name]
