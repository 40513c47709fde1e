"""`vortex-rs demo`: runs the atlas and the scan on a real model's activations."""

import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import click
import numpy as np

import vortex_rs as vx
from vortex_rs._core.arrays import Array
from vortex_rs._core.extras import needs
from vortex_rs._report import check_report_path, report_on_arrays
from vortex_rs.atlas._distributed import Fitted
from vortex_rs.cli._progress import progress

MODEL = "distilbert/distilgpt2"
CONTEXT, WINDOWS, BATCH = 256, 128, 8
LAYERS = {0: "embedding output", 3: "after block 3"}
STATES = 16


@click.command()
@click.option("--report", type=click.Path(dir_okay=False), help="Also write an HTML report here.")
def demo(report: str | None) -> None:
    """Run the atlas and the scan on distilgpt2's activations.

    The model (350 MB) is downloaded from huggingface.co the first time. The text is the language
    reference that ships with Python.
    """
    if report is not None:
        check_report_path(report)
    ids, layers = _activations()
    split = len(ids) * 3 // 4
    click.echo(f"\nNuisance atlas: {MODEL}, {len(ids)} windows of {CONTEXT} tokens")
    atlases, columns = zip(*(_atlas_figures(x, ids, split) for x in layers), strict=True)
    click.echo(f"{'':38}" + "".join(f"{name:>18}" for name in LAYERS.values()))
    for heading, rows in columns[0].items():
        click.echo(heading)
        for label in rows:
            cells = "".join(f"{column[heading][label]:>18}" for column in columns)
            click.echo(f"  {label:36}{cells}")
    _show_scan(layers[-1])
    if report is not None:
        report_on_arrays(atlases[-1], layers[-1], ids, f"{MODEL}, {LAYERS[max(LAYERS)]}", report)
        click.echo(f"\nReport: {report}")


def _activations() -> tuple[Array, list[Array]]:
    with needs("hf"):
        import torch
        import transformers

    click.echo(f"Loading {MODEL}", err=True)
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    # The last hidden state is normalised, so keep one block more than is read.
    model = transformers.AutoModel.from_pretrained(MODEL, n_layer=max(LAYERS) + 1)
    tokens = np.array(tokenizer("\n".join(topics.values()))["input_ids"])
    windows = tokens[: len(tokens) // CONTEXT * CONTEXT].reshape(-1, CONTEXT)
    # Topics quote each other, so held-out windows come from a different stretch of the text.
    ids = windows[:WINDOWS]
    batches, states = torch.from_numpy(ids).split(BATCH), []
    with torch.inference_mode():
        for batch in progress(batches, len(batches), "Running the model"):
            hidden = model(batch, output_hidden_states=True, use_cache=False).hidden_states
            states.append([hidden[layer].numpy() for layer in LAYERS])
    return ids, [np.concatenate(layer) for layer in zip(*states, strict=True)]


def _atlas_figures(x: Array, ids: Array, split: int) -> tuple[vx.Atlas, dict[str, dict[str, str]]]:
    """Fits a default atlas to the windows before `split`, and evaluates it on the rest.

    Returns the atlas, and the table's cells by heading and label.
    """
    seen, unseen = (x[:split], ids[:split]), (x[split:], ids[split:])
    seconds, atlas = _timed(lambda: vx.fit_atlas(*seen))
    plain = vx.AtlasConfig(sink_positions=atlas.sink_positions)
    refit = vx.fit_atlas(atlas.transform(*seen), ids[:split], config=plain)
    found, held_out = atlas.evaluate(*unseen), {}
    for kind, before in found.before.items():
        held_out[f"{kind}, before -> after"] = f"{before:.2%} -> {found.after[kind]:.2%}"
    held_out["absorbed"] = f"{found.absorbed:.1%}"
    fit = {
        "sink (position 0), of all variance": f"{atlas.sink_share:.1%}"
        if atlas.sink_positions
        else "none",
        "absorbed, of the rest": f"{atlas.variance_absorbed:.1%}",
        "  by position alone": f"{atlas.absorbed_by_block['position']:.1%}",
        "  by frequency alone": f"{atlas.absorbed_by_block['frequency']:.1%}",
        "noise floor": f"{atlas.noise_floor:.2%}",
        "refit on the residual": f"{refit.variance_absorbed:.1e}",
        "time to fit": f"{seconds * 1e3:.0f} ms",
    }
    figures = {"Held out (the last quarter), as shares of its variance": held_out, "The fit": fit}
    return Fitted(atlas).with_provenance(held_out=found).atlas, figures


def _show_scan(x: Array) -> None:
    """Scans eight windows as one sequence, with random projections in place of trained ones."""
    import torch

    u = torch.from_numpy(x[:8]).flatten(0, 1)[None]
    u = torch.nn.functional.layer_norm(u, u.shape[-1:])
    dim, generator = u.shape[-1], torch.Generator().manual_seed(0)
    weights = torch.randn(dim, dim + 2 * STATES, generator=generator) / dim**0.5
    delta, B, C = (u @ weights).split([dim, STATES, STATES], -1)
    A = -torch.logspace(-2, 1, STATES).repeat(dim, 1)
    inputs = (u, delta, A, B, C)

    exact = _torch_loop(*(tensor.double() for tensor in inputs)).numpy()
    click.echo(f"\nSelective scan: shape {tuple(u.shape)}, n {STATES}; error against float64")
    ours = _timed(lambda: vx.selective_scan(*inputs, delta_softplus=True)[0])
    loop = _timed(lambda: _torch_loop(*inputs).numpy())
    for name, (seconds, y) in (("torch loop", loop), ("vortex-rs", ours)):
        error = np.abs(y - exact).max() / np.abs(exact).max()
        click.echo(f"  {name:12}{seconds * 1e3:8.1f} ms   error {error:.1e}")
    how = f"{vx._native.isa()}, {vx.get_num_threads()} threads"
    click.echo(f"  {loop[0] / ours[0]:.0f} times faster ({how})")


def _torch_loop(u: Any, delta: Any, A: Any, B: Any, C: Any) -> Any:
    import torch

    dt, h, ys = torch.nn.functional.softplus(delta)[..., None], torch.zeros_like(A), []
    for t in range(u.shape[1]):
        h = torch.exp(dt[:, t] * A) * h + dt[:, t] * u[:, t, :, None] * B[:, t, None]
        ys.append((h * C[:, t, None]).sum(-1))
    return torch.stack(ys, 1)


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    """The best time of five calls, and the result."""
    best = float("inf")
    for _ in range(5):
        start = time.perf_counter()
        result = call()
        best = min(best, time.perf_counter() - start)
    return best, result
