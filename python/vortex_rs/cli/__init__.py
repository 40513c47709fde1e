"""The `vortex-rs` command."""

import click

from vortex_rs import __version__
from vortex_rs.cli._common import Commands
from vortex_rs.cli._corpus import apply, fit, score
from vortex_rs.cli._demo import demo
from vortex_rs.cli._harvest import harvest
from vortex_rs.cli._info import info
from vortex_rs.cli._parity import parity
from vortex_rs.cli._run import run


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="vortex-rs")
def main() -> None:
    """Regress position and token frequency out of activations, and run selective scans."""


for command in (harvest, fit, score, apply, run, info, demo, parity):
    main.add_command(command)
