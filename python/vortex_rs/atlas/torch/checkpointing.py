"""Keeps gradient checkpointing from running a hook point again in the backward pass.

By then the call's tokens are unknown, and the hooks may be gone, which would give wrong gradients
without an error. A block's own hooks are outside its checkpoint, so this concerns only the sites
inside a block.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from vortex_rs.atlas.torch.eager import uncompiled
from vortex_rs.atlas.torch.hooks import Handle, Site
from vortex_rs.atlas.torch.names import CHECKPOINT_WRAPPED


class CheckpointPause:
    """Turns checkpointing off in the blocks around a site, for each call that needs the site."""

    def __init__(self, site: Site, is_needed: Callable[[], bool]) -> None:
        self._path, self._is_needed = site.module.split("."), is_needed
        # The blocks that each thread has turned off.
        self._paused: dict[int, list[nn.Module]] = {}

    def register(self, model: nn.Module) -> list[Handle]:
        return [
            model.register_forward_pre_hook(self._pause),
            model.register_forward_hook(self._resume, always_call=True),
        ]

    @uncompiled
    def _pause(self, module: nn.Module, args: Any) -> None:
        if not torch.is_grad_enabled() or not self._is_needed():
            return
        if CHECKPOINT_WRAPPED in self._path:
            block = ".".join(self._path[: self._path.index(CHECKPOINT_WRAPPED)])
            raise ValueError(
                f"the atlas's layer is inside torch's checkpoint_wrapper, which would run it again "
                f"in the backward pass. Leave {block} unwrapped, or use torch.no_grad()"
            )
        for name in self._path[:-1]:
            module = module.get_submodule(name)
            if isinstance(module, GradientCheckpointingLayer) and module.gradient_checkpointing:
                self._paused.setdefault(threading.get_ident(), []).append(module)
                module.gradient_checkpointing = False

    @uncompiled
    def _resume(self, *_: Any) -> None:
        for block in self._paused.pop(threading.get_ident(), ()):
            block.gradient_checkpointing = True  # type: ignore[assignment]
