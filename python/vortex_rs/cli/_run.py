"""`vortex-rs run`."""

from pathlib import Path

import click

from vortex_rs._stand_ins.run import run_script


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as for `python -m`.")
@click.option("--keep-cuda", is_flag=True, help="Do not send the script's CUDA code to the CPU.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(is_module: bool, keep_cuda: bool, script: str, args: tuple[str, ...]) -> None:
    """Run a Python script that was written for mamba_ssm.

    Its imports of mamba_ssm, causal_conv1d and their compiled extensions give vortex-rs's
    stand-ins, also in its workers. If there is no CUDA device, its CUDA code runs on the CPU.
    Everything after SCRIPT goes to the script.
    """
    if not is_module and not Path(script).exists():
        raise click.BadParameter(f"{script} does not exist", param_hint="SCRIPT")
    run_script(script, args, is_module=is_module, redirects=not keep_cuda)
