"""`whisperjet eval`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

from whisperjet.cli.flags import Group, changed
from whisperjet.cli.inputs import require_writable
from whisperjet.cli.models import ModelFlags, check_before_download
from whisperjet.cli.terminal import Terminal
from whisperjet.options import Options


def evaluate(
    dataset: Annotated[
        str,
        typer.Argument(
            metavar="DATASET",
            help="A LibriSpeech folder, a JSON Lines or CSV manifest, Kaldi's wav.scp, or a Hugging Face dataset.",
        ),
    ],
    *,
    config: Annotated[str | None, Option(help="A Hugging Face dataset's configuration.")] = None,
    split: Annotated[
        str | None, Option(help="A Hugging Face dataset's split: by default test, or its only one.")
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Score only the first utterances.")] = None,
    metric: Annotated[Literal["wer", "cer"] | None, Option(help="By default, the language's usual one.")] = None,
    normalizer: Annotated[
        Literal["english", "basic", "none"] | None, Option(help="By default, english for English and basic otherwise.")
    ] = None,
    worst: Annotated[int, Option(min=0, help="How many of the worst utterances to show.")] = 5,
    max_error_rate: Annotated[
        float | None, Option(min=0, metavar="PERCENT", help="Fail above this error rate.")
    ] = None,
    output_dir: Annotated[
        Path | None, Option("--output-dir", "-o", metavar="DIR", help="Write rtf-, errs-, recogs- and JSON reports.")
    ] = None,
    name: Annotated[str | None, Option(help="The reports' name. By default, the dataset's.")] = None,
    json: Annotated[bool, Option("--json", help="Print JSON in place of the summary.")] = False,
    choice: ModelFlags,
    options: Annotated[Options, Group("Transcription", omit=("ranges", "track"))],
    terminal: Terminal,
) -> None:
    """Measure a model's error rate and speed on a dataset."""
    if name is not None and (output_dir is None or not re.fullmatch(r"[^/\\]+", name)):
        raise typer.BadParameter("it is part of a file name in --output-dir", param_hint="--name")
    from whisperjet.evaluate import datasets, reports, run

    check_before_download(choice.model, options)
    utterances = datasets.read_dataset(dataset, config=config, split=split, limit=limit)
    if output_dir:
        require_writable(output_dir)
    with choice.load(terminal) as model:
        evaluation = run.evaluate(
            model, utterances, metric=metric, normalizer=normalizer, progress=terminal, **changed(options)
        )
        settings: dict[str, Any] = {
            "dataset": dataset,
            "model": choice.model,
            "precision": model.precision,
            "device": model.description,
        }
    settings |= {
        "batch_size": choice.batch_size,
        "static_batches": choice.static_batches,
        "beam_size": options.beam_size,
    }
    settings["options"] = changed(options)
    for outcome in evaluation.unreadable:
        terminal.fail(f"utterance {outcome.id}: {outcome.problem}")
    if output_dir:
        try:
            reports.write_reports(evaluation, output_dir, name or Path(dataset).resolve().stem, settings)
        except OSError as error:  # The result is still printed.
            terminal.fail(error)
    terminal.write(reports.as_json(evaluation, settings) if json else reports.summary(evaluation, worst))
    if max_error_rate is not None and not evaluation.error_rate <= max_error_rate:
        terminal.fail(f"{evaluation.metric.upper()} is {evaluation.error_rate:.2f}%, above {max_error_rate:g}%")
