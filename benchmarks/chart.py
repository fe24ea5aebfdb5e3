"""Draws the README's chart from races' results: `python benchmarks/chart.py race.json... > docs/speed.svg`."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from entries import OURS

TITLES = {"clips": "A set of short clips", "singles": "One clip at a time", "long": "A long recording"}
ENGINES = {OURS: ("whisperjet", "#1f6feb"), "openvino": ("OpenVINO GenAI", "#8c959f")}
ENGINES["faster-whisper"] = ("faster-whisper", "#c8d1da")
LEFT, TOP, COLUMN, ROW, BAR, LONGEST = 64, 62, 262, 66, 17, 160


def text(x: float, y: float, words: str, weight: str = "normal") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" font-weight="{weight}">{words}</text>'


def bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length:.0f}" height="{BAR - 3}" rx="2" fill="{colour}"/>'


def panel(x: int, y: int, rows: list[dict[str, Any]]) -> Iterator[str]:
    """Each engine at its fastest setting, on a scale of the panel's own."""
    best = {name: max((row for row in rows if row["engine"] == name), key=lambda row: row["rtfx"]) for name in ENGINES}
    scale = LONGEST / max(row["rtfx"] for row in best.values())
    for index, (name, row) in enumerate(best.items()):
        top, length = y + index * BAR, row["rtfx"] * scale
        yield bar(x, top, length, ENGINES[name][1])
        label = f"{row['rtfx']:.1f}" + (f" ({row['ratio']:.1f}x)" if name == OURS else "")
        yield text(x + length + 5, top + 11, label, "bold" if name == OURS else "normal")


def main() -> None:
    races = [race for name in sys.argv[1:] for race in json.loads(Path(name).read_text())["races"]]
    models = list(dict.fromkeys(race["model"] for race in races))
    width, height = LEFT + COLUMN * len(TITLES), TOP + ROW * len(models)
    parts = ['<rect width="100%" height="100%" rx="6" fill="#fff"/>', text(12, 23, "Seconds of audio per second")]
    for index, (name, colour) in enumerate(ENGINES.values()):
        parts += [bar(LEFT + COLUMN + 150 * index, 12, 14, colour), text(LEFT + COLUMN + 150 * index + 20, 23, name)]
    parts += [text(LEFT + COLUMN * index, TOP - 10, title, "bold") for index, title in enumerate(TITLES.values())]
    parts += [text(12, TOP + ROW * index + 28, model, "bold") for index, model in enumerate(models)]
    for race in (race for race in races if race["workload"] in TITLES):
        x, y = LEFT + COLUMN * list(TITLES).index(race["workload"]), TOP + ROW * models.index(race["model"])
        parts += panel(x, y, [row for row in race["rows"] if not row["error"]])
    style = 'font-family="system-ui, sans-serif" font-size="13" fill="#24292f"'
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" {style}>', *parts, "</svg>", sep="\n"
    )


if __name__ == "__main__":
    main()
