"""`vortex-rs info`, and the printing of an atlas's figures, which `fit` and `score` share."""

import dataclasses
from pathlib import Path
from typing import Any

import click

import vortex_rs as vx
from vortex_rs import _native
from vortex_rs.atlas._distributed import Fitted
from vortex_rs.cli._common import PATH, echo_json, json_option

_FIELDS = (
    "n_rows",
    "variance_absorbed",
    "absorbed_by_block",
    "noise_floor",
    "sink_positions",
    "sink_share",
    "n_design",
    "rank",
    "design_rank_deficient",
    "factorization",
    "frequency_moments",
)


@click.command()
@click.argument("atlas", required=False, type=PATH)
@json_option
def info(atlas: Path | None, as_json: bool) -> None:
    """Describe a saved ATLAS. With no ATLAS, show the instruction set, threads and backends."""
    if atlas is not None:
        echo_atlas(vx.Atlas.load(atlas), as_json)
        return
    try:
        from vortex_rs.torch._backends import unavailable_reasons

        reasons = unavailable_reasons()
    except ModuleNotFoundError as error:
        reasons = {"reference": str(error), "rust": None, "triton": str(error)}
    fields = {"version": vx.__version__, "isa": _native.isa(), "threads": vx.get_num_threads()}
    if as_json:
        backends = {name: {"available": not why, "reason": why} for name, why in reasons.items()}
        echo_json(fields | {"backends": backends})
    else:
        lines = {
            name: f"not available: {why}" if why else "available" for name, why in reasons.items()
        }
        echo_fields(fields | {"backends": lines})


def echo_atlas(atlas: vx.Atlas, as_json: bool, **json_only: Any) -> None:
    fields = {"dims": len(atlas.per_dim_absorbed)} | {
        name: getattr(atlas, name) for name in _FIELDS
    }
    if len(atlas.prefix_pairs):
        fields["n_prefix_pairs"] = len(atlas.prefix_pairs)
    if atlas.config.token_effects:
        fields["n_token_effects"] = len(atlas.effect_token_ids)
    fields["config"] = dataclasses.asdict(atlas.config)
    fields |= Fitted(atlas).provenance.fields()
    if atlas.held_out is not None:
        fields["held_out"] = dataclasses.asdict(atlas.held_out)
    if as_json:
        echo_json(fields | {"per_dim_absorbed": atlas.per_dim_absorbed.tolist()} | json_only)
    else:
        echo_fields(fields)


def echo_fields(fields: dict[str, Any], indent: str = "") -> None:
    for name, value in fields.items():
        if isinstance(value, dict):
            click.echo(indent + name)
            echo_fields(value, indent + "  ")
        else:
            parts = value if isinstance(value, tuple) else (value,)
            text = ", ".join(f"{x:.6g}" if isinstance(x, float) else str(x) for x in parts)
            click.echo(f"{indent + name:26}{text}")
