"""The table of the model families that `accelerate` takes, with one row for each.

Classes are identified by name, so that transformers imports no family but the model's own.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from vortex_rs._transformers import mamba1, mamba2
from vortex_rs._transformers.hooks import Replacement

# Takes transformers' `forward`, the module, and every argument by name. Returns the call's result.
Wrapper = Callable[[Callable[..., Any], Any, dict[str, Any]], Any]
# What a class is to its family. A head is a backbone with an output layer, which can `generate`.
Role = Literal["mixer", "norm", "layer", "backbone", "head"]


@dataclass(frozen=True)
class MixerKind:
    """How to switch a kind of mixer to the kernels. Give either `forward` or `wrapper`.

    Attributes:
        forward: Replaces transformers' `forward`. A user's subclass of the mixer may compute
            something else, and so is left alone.
        wrapper: Prepares the arguments of transformers' `forward`, also in a user's subclass.
        hooks: What replaces each of the mixer's kernel hooks, by the hook's name.
    """

    forward: Callable[..., Any] | None = None
    wrapper: Wrapper | None = None
    hooks: Mapping[str, Replacement] = field(default_factory=dict)


@dataclass(frozen=True)
class Family:
    """One of transformers' architectures.

    Attributes:
        name: The prefix of its class names.
        model_type: Its folder in `transformers.models`.
        mixer, mixer_kind: The name of its mixer's class, and how to switch that class.
        has_attention: Whether it is a hybrid, whose attention must keep documents apart too.
        drops_kwargs: The names of its classes whose `forward` does not pass keyword arguments on.
    """

    name: str
    model_type: str
    mixer: str
    mixer_kind: MixerKind
    has_attention: bool = True
    drops_kwargs: tuple[str, ...] = ()

    @property
    def module(self) -> str:
        return f"transformers.models.{self.model_type}.modeling_{self.model_type}"

    @property
    def roles(self) -> dict[str, Role]:
        """The classes that `accelerate` changes, by name. A family need not have the gated norm."""
        layers: dict[str, Role] = dict.fromkeys(self.drops_kwargs, "layer")
        return layers | {
            self.mixer: "mixer",
            f"{self.name}RMSNorm": "norm",
            f"{self.name}RMSNormGated": "norm",
            f"{self.name}Model": "backbone",
            f"{self.name}ForCausalLM": "head",
        }


_MAMBA1 = MixerKind(forward=mamba1.make_forward())
_MAMBA1_WITH_NORMS = MixerKind(forward=mamba1.make_forward(has_norms=True))
_MAMBA1_WITH_HEADS = MixerKind(forward=mamba1.make_forward(has_heads=True))
_MAMBA2 = MixerKind(wrapper=mamba2.call_mixer, hooks=mamba2.HOOKS)

FAMILIES = (
    Family(
        "Mamba",
        "mamba",
        "MambaMixer",
        _MAMBA1,
        has_attention=False,
        drops_kwargs=("MambaForCausalLM", "MambaModel"),
    ),
    Family(
        "FalconMamba",
        "falcon_mamba",
        "FalconMambaMixer",
        _MAMBA1_WITH_NORMS,
        has_attention=False,
        drops_kwargs=("FalconMambaForCausalLM", "FalconMambaModel"),
    ),
    Family(
        "Jamba",
        "jamba",
        "JambaMambaMixer",
        _MAMBA1_WITH_NORMS,
        drops_kwargs=("JambaMambaDecoderLayer",),
    ),
    Family("Zamba", "zamba", "ZambaMambaMixer", _MAMBA1_WITH_HEADS),
    Family("Mamba2", "mamba2", "Mamba2Mixer", _MAMBA2, has_attention=False),
    Family("Bamba", "bamba", "BambaMixer", _MAMBA2),
    Family("FalconH1", "falcon_h1", "FalconH1Mixer", _MAMBA2),
    Family("GraniteMoeHybrid", "granitemoehybrid", "GraniteMoeHybridMambaLayer", _MAMBA2),
    Family("NemotronH", "nemotron_h", "NemotronHMamba2Mixer", _MAMBA2),
    Family("Zamba2", "zamba2", "Zamba2MambaMixer", _MAMBA2),
)
BY_MODEL_TYPE = {family.model_type: family for family in FAMILIES}
_BY_CLASS = {
    (family.module, name): (family, role)
    for family in FAMILIES
    for name, role in family.roles.items()
}


class Match(NamedTuple):
    """A class of transformers' that is in the table."""

    base: Any
    family: Family
    role: Role

    @property
    def replaces_forward(self) -> bool:
        """Whether our `forward` computes the result itself, and so suits no user's subclass."""
        is_replaced_mixer = self.role == "mixer" and self.family.mixer_kind.forward is not None
        return is_replaced_mixer or self.role == "norm"

    @property
    def drops_kwargs(self) -> bool:
        return self.base.__name__ in self.family.drops_kwargs


def find(cls: type[Any]) -> Match | None:
    """The class in the table that `cls` is or derives from."""
    # Our subclasses can have the name and module of their base, which must be found first.
    for base in reversed(cls.__mro__):
        if entry := _BY_CLASS.get((base.__module__, base.__name__)):
            return Match(base, *entry)
    return None
