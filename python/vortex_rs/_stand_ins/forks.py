"""Finds a *fork*: a copy of `mamba_ssm` or `causal_conv1d` that may hold another model.

A fork's own Python runs, on our kernels. Any copy counts as one unless it is known to be a release.
"""

import base64
import functools
import hashlib
import importlib.metadata
import inspect
import re
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from vortex_rs._stand_ins import STUBS
from vortex_rs._stand_ins.imports import around_execution

_UPSTREAM = r"github\.com/(state-spaces/mamba|Dao-AILab/causal-conv1d)/releases/download/"


def find(name: str) -> ModuleSpec | None:
    """The fork that Python would import but for us, if there is one."""
    # The path may also have the stubs of another environment's vortex-rs.
    path = [each for each in sys.path if Path(each).parts[-2:] != STUBS.parts[-2:]]
    spec = PathFinder.find_spec(name, path)
    if spec is None or spec.origin is None:
        # An editable install has a finder of its own, after the one for the path.
        later = sys.meta_path[sys.meta_path.index(PathFinder) + 1 :]
        spec = next(filter(None, (each.find_spec(name, None) for each in later)), spec)
    if spec is None or not spec.submodule_search_locations:
        return spec
    folder = Path(next(iter(spec.submodule_search_locations)))
    if spec.origin is None:
        # A folder with no `__init__.py` may as well hold a clone, or data.
        return spec if (folder / "modules").is_dir() or (folder / "ops").is_dir() else None
    return None if _is_release(folder) else spec


def _is_release(folder: Path) -> bool:
    """Whether the package came from an index or from its makers, and is still as it was installed.

    Some projects tell their users to copy a fork's files over the installed ones.
    """
    for each in importlib.metadata.distributions(name=folder.name, path=[str(folder.parent)]):
        source = each.read_text("direct_url.json")
        recorded = {str(file): file.hash for file in each.files or ()}
        return (source is None or bool(re.search(_UPSTREAM, source))) and all(
            _has_hash(file, recorded.get(file.relative_to(folder.parent).as_posix()))
            for file in folder.rglob("*.py")
        )
    return False


def _has_hash(file: Path, recorded: importlib.metadata.FileHash | None) -> bool:
    if recorded is None:
        return False
    digest = hashlib.new(recorded.mode, file.read_bytes()).digest()
    return base64.urlsafe_b64encode(digest).rstrip(b"=").decode() == recorded.value


def announced(spec: ModuleSpec) -> ModuleSpec:
    """Says on import that a fork runs, since any change that it made to a kernel is lost."""
    where = next(iter(spec.submodule_search_locations or [str(spec.origin)]))
    line = f"vortex-rs: running the {spec.name} in {where}, with our kernels in place of its own."
    if spec.loader is None:
        print(line, file=sys.stderr)
        return spec
    return around_execution(spec, before=lambda: print(line, file=sys.stderr))


def with_generation_mended(spec: ModuleSpec) -> ModuleSpec:
    """For a fork's `utils.generation`."""
    return around_execution(spec, _restore_output_classes, _decode_without_graphs)


def _restore_output_classes() -> None:
    """transformers has merged the two classes that older forks import."""
    generation = importlib.import_module("transformers.generation")
    for name in ("GreedySearchDecoderOnlyOutput", "SampleDecoderOnlyOutput"):
        if not hasattr(generation, name):
            setattr(generation, name, generation.GenerateDecoderOnlyOutput)


def _decode_without_graphs(module: ModuleType) -> None:
    """`cg=True` asks for CUDA graphs, which only save time."""
    decode = getattr(module, "decode", None)
    if decode is None or "cg" not in inspect.signature(decode).parameters:
        return

    @functools.wraps(decode)
    def wrapped(input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        if not input_ids.is_cuda:
            kwargs.pop("cg", None)
        return decode(input_ids, *args, **kwargs)

    vars(module)["decode"] = wrapped
