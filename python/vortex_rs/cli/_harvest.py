"""`vortex-rs harvest`."""

from typing import Any

import click

from vortex_rs import shards
from vortex_rs._harvest import DTYPES, FORMATS
from vortex_rs.cli._common import FOLDER, PATH, echo_json, json_option
from vortex_rs.cli._progress import token_progress


def _layer(text: str) -> int | str:
    try:
        return int(text)
    except ValueError:
        return text


@click.command(context_settings={"show_default": True})
@click.argument("model")
@click.argument("texts", metavar="TEXT...", nargs=-1, required=True, type=PATH)
@click.option(
    "--layer",
    type=_layer,
    metavar="INDEX|NAME",
    required=True,
    multiple=True,
    help="An index into hidden_states, a module's name for its output, or NAME:input. In most "
    "models 0 is the embedding's output; in Mamba models it is the first block's. Repeat the "
    "option to save each layer in a folder of its own, such as OUT/layer-3.",
)
@click.option("--context", type=int, required=True, help="How many tokens the model sees at once.")
@click.option("--out", type=FOLDER, required=True, help="The folder for the shards.")
@click.option(
    "--column",
    help="The column with the text, chat or token ids. By default, a row gives the first of text, "
    "messages and input_ids that is not empty.",
)
@click.option(
    "--format", type=click.Choice(FORMATS), help="The format of every TEXT, whatever its suffix."
)
@click.option("--pack", is_flag=True, help="Join records with the end token, and pad only once.")
@click.option("--max-tokens", type=int, metavar="N", help="Stop at N real tokens.")
@click.option("--batch-size", default=8, help="Windows of --context tokens in each forward pass.")
@click.option(
    "--dtype",
    type=click.Choice(DTYPES),
    default=DTYPES[0],
    help="The dtype of the model and the shards.",
)
@click.option("--device", default="cpu", help="Where the model runs, such as cuda.")
@json_option
def harvest(as_json: bool, **options: Any) -> None:
    """Save a model's activations on some texts as safetensors shards.

    MODEL is a transformers model's name or folder. Each TEXT is UTF-8 text, JSON Lines, CSV, TSV,
    Parquet, Arrow, a dataset saved to disk, or a folder of such files. After an interruption, the
    same command finishes the job.
    """
    written = shards.harvest(**options, progress=token_progress)
    if as_json:
        echo_json({"written": list(map(str, written))})
    else:
        click.echo(f"Shards written to {options['out']}: {len(written)}")
