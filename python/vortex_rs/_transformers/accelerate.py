"""The public function. The root package exports it, so it imports torch only when it is called."""

from typing import TYPE_CHECKING, TypeVar

from vortex_rs._core.extras import needs
from vortex_rs._transformers.version import check_transformers

if TYPE_CHECKING:
    from torch import nn

Model = TypeVar("Model", bound="nn.Module")


def accelerate(model: Model) -> Model:
    """Makes a transformers model run its recurrences and convolutions on vortex-rs's kernels.

    This applies to prefill, cached generation and training. The model then also keeps packed
    documents apart, and skips padding wherever it is. No other model changes. The manual's page
    `docs/transformers.md` lists the model families.

    Returns:
        `model` itself, whose parameters, config and saved files are as before.

    Raises:
        ImportError: If transformers is older than the `accelerate` extra asks for.
        ValueError: If the model has no layer of a known family. The message lists the families.
        RuntimeError: If transformers lacks a kernel hook that a layer needs. The model is then
            left unchanged.
    """
    check_transformers()
    with needs("accelerate"):
        from vortex_rs._transformers.switch import switch_model

    switch_model(model)
    return model


accelerate.__module__ = "vortex_rs.mamba"
