"""`vortex-rs fit`, `score` and `apply`."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from vortex_rs import DEFAULT_ROPE_BASE, AtlasConfig, shards
from vortex_rs._core.warn import warn
from vortex_rs._report import check_report_path
from vortex_rs.atlas._distributed import check_replaceable
from vortex_rs.cli._common import (
    FILE,
    FOLDER,
    PATH,
    echo_json,
    json_option,
    warnings_so_far,
)
from vortex_rs.cli._info import echo_atlas, echo_fields
from vortex_rs.cli._progress import progress
from vortex_rs.shards._interface import ROLES, find_corpus

_DEFAULTS = AtlasConfig()


def _roles(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    roles: dict[str, str] = {}
    for pair in pairs:
        name, _sign, role = pair.rpartition("=")
        if not name:
            raise click.BadParameter(f"{pair!r} is not NAME=ROLE, such as valid=mask")
        if roles.setdefault(name, role) != role:
            raise click.BadParameter(f"{name} is given two roles")
    return roles


def _max_norm(_: click.Context, __: click.Parameter, text: str) -> float | str | None:
    if text.lower() in ("auto", "none"):
        return "auto" if text.lower() == "auto" else None
    try:
        return float(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a number, auto or none") from None


def _corpus_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.option(
            "--key", metavar="NAME", help="The array of activations, if a file has several."
        ),
        click.option(
            "--token-ids", type=FILE, help="A file with the token ids of all inputs, in order."
        ),
        click.option(
            "--row-array",
            "row_arrays",
            multiple=True,
            metavar="NAME=ROLE",
            callback=_roles,
            help=f"The role of an array whose name does not show it: {', '.join(ROLES)}.",
        ),
        click.option(
            "--check-origin/--no-check-origin",
            default=True,
            help="Refuse a mismatch in model, layer or hook, or between raw and cleaned files.",
        ),
        click.option(
            "--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler's workers."
        ),
        click.option("--workers", type=int, metavar="N", help="Run on N local Dask workers."),
        json_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command(context_settings={"show_default": True})
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=PATH)
@click.option("--out", type=FILE, required=True, help="Where to save the atlas.")
@click.option("--report", type=FILE, help="Also write an HTML report on the fit to this file.")
@click.option(
    "--positional-harmonics",
    default=_DEFAULTS.positional_harmonics,
    help="Pairs of Fourier columns for position; 0 for none.",
)
@click.option(
    "--rope-base",
    type=float,
    help=f"The model's rope_theta. By default what the shards record, else {DEFAULT_ROPE_BASE:g}.",
)
@click.option(
    "--token-frequency-degree",
    default=_DEFAULTS.token_frequency_degree,
    help="The highest power of log token frequency; 0 for none.",
)
@click.option("--ridge", default=_DEFAULTS.ridge, help="The regression's L2 penalty.")
@click.option(
    "--sink-positions",
    default=_DEFAULTS.sink_positions,
    metavar="N|auto",
    help="How many leading positions are attention sinks, each of which gets its own mean.",
)
@click.option(
    "--token-effects",
    default=str(_DEFAULTS.token_effects),
    metavar="K|all",
    help="Give each of the K commonest tokens its own vector. This removes token identity.",
)
@click.option(
    "--token-shrinkage",
    default=_DEFAULTS.token_shrinkage,
    help="The L2 penalty on the vectors of --token-effects; above 0.",
)
@click.option(
    "--max-norm",
    default="auto",
    metavar="K|auto|none",
    callback=_max_norm,
    help="Leave out rows above K times the median norm, except at sink positions. auto does so "
    "if a few such rows hold much of the variance, and none keeps every row.",
)
@click.option(
    "--holdout",
    type=float,
    metavar="SHARE",
    help="Keep this share of whole sequences, such as 0.1, out of the fit, and report on them.",
)
@click.option(
    "--exclude-tokens",
    multiple=True,
    metavar="ID,...",
    callback=lambda _, __, lists: [click.INT(id_) for each in lists for id_ in each.split(",")],
    help="Leave these tokens' rows out of the fit. Other rows keep their positions.",
)
@_corpus_options
def fit(
    inputs: tuple[Path, ...],
    out: Path,
    report: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Fit an atlas to files of activations, and save it.

    Each INPUT is a file or a folder: safetensors, .npy, .npz, .pt, or a SAELens cache. A file's one
    float array holds the activations. Its arrays token_ids, attention_mask, lengths, positions,
    exclude, log_frequency and covariates are used too, also under common synonyms.
    """
    reading = {name: options[name] for name in ("key", "token_ids", "row_arrays")}
    outputs = [out] if report is None else [out, report]
    find_corpus(inputs, **reading).refuse_inputs(outputs)
    _check_writable(outputs)
    check_replaceable(out)
    if report is not None:
        check_report_path(report)
    settings = {field.name: options.pop(field.name) for field in dataclasses.fields(AtlasConfig)}
    for name in ("sink_positions", "token_effects"):
        settings[name] = int(settings[name]) if settings[name].isdecimal() else settings[name]
    config = AtlasConfig(**settings)

    atlas = shards.fit(inputs, config=config, progress=progress, **options)
    for path in outputs:
        path.parent.mkdir(parents=True, exist_ok=True)
    atlas.save(out)
    if config.token_frequency_degree and atlas.frequency_moments is None:
        warn("the inputs have no token ids, so frequency is not fitted. See --token-ids")
    if report is not None:
        # The fit has already checked the origins, if it was asked to.
        shards.report(atlas, inputs, report, progress=progress, check_origin=False, **reading)
    echo_atlas(atlas, as_json, warnings=warnings_so_far())


def _check_writable(outputs: list[Path]) -> None:
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise ValueError(f"--out and --report are both {outputs[0]}")
    for path in outputs:
        folder = next(each for each in path.absolute().parents if each.exists())
        if not folder.is_dir():
            raise NotADirectoryError(f"{path} cannot be written: {folder} is not a folder")
        if not os.access(folder, os.W_OK):
            raise PermissionError(f"{path} cannot be written: its folder is read-only")


@click.command()
@click.argument("atlas", type=FILE)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=PATH)
@click.option("--out", type=FOLDER, required=True, help="The folder for the cleaned files.")
@_corpus_options
def apply(as_json: bool, **options: Any) -> None:
    """Write a cleaned copy of each file, in its own format and dtype.

    ATLAS is a file that `fit` saved. Each INPUT is a file or a folder, as for `fit`. After an
    interruption, the same command finishes the job without redoing finished files.
    """
    result = shards.apply(**options, progress=progress)
    if as_json:
        echo_json({name: list(map(str, paths)) for name, paths in vars(result).items()})
    else:
        counts = f"{len(result.written)} written, {len(result.skipped)} already done"
        click.echo(f"Cleaned files in {options['out']}: {counts}")


@click.command()
@click.argument("atlas", type=FILE)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=PATH)
@_corpus_options
def score(atlas: Path, as_json: bool, **options: Any) -> None:
    """Measure how much position and frequency the files hold, before and after cleaning.

    ATLAS is a file that `fit` saved. Each INPUT is a file or a folder, as for `fit`. Each figure is
    a share of the files' variance. Frequency is what different tokens of one frequency have in
    common. Files that the fit has seen give optimistic figures.
    """
    fields = dataclasses.asdict(shards.score(atlas, **options, progress=progress))
    (echo_json if as_json else echo_fields)(fields)
