"""The table of the model families that `accelerate` takes, with one row for each.

Classes are identified by name, so that transformers imports no family but the model's own.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from vortex_rs._transformers import conv, delta, dynamic_conv, mamba1, mamba2, ngrams
from vortex_rs._transformers.attention_kinds import AttentionKind
from vortex_rs._transformers.hooks import Replacement

# Takes transformers' `forward`, the module, and every argument by name. Returns the call's result.
Wrapper = Callable[[Callable[..., Any], Any, dict[str, Any]], Any]
# What a class is to its family. A head is a backbone with an output layer, which can `generate`.
# Of a dense module, such as an MLP, only the linear layers change.
Role = Literal["mixer", "norm", "dense", "layer", "backbone", "head"]


@dataclass(frozen=True)
class MixerKind:
    """How to switch a kind of mixer to the kernels. Give either `forward` or `wrapper`.

    Attributes:
        forward: Replaces transformers' `forward`. A user's subclass of the mixer may compute
            something else, and so is left alone.
        wrapper: Prepares the arguments of transformers' `forward`, also in a user's subclass.
        hooks: What replaces each of the mixer's kernel hooks, by the hook's name.
        methods: Further methods of the mixer to replace.
    """

    forward: Callable[..., Any] | None = None
    wrapper: Wrapper | None = None
    hooks: Mapping[str, Replacement] = field(default_factory=dict)
    methods: Mapping[str, Callable[..., Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Family:
    """One of transformers' architectures.

    Attributes:
        name: The prefix of its class names. The other fields give class names without it.
        model_type: Its folder in `transformers.models`.
        mixers: Its classes that mix tokens other than by attention, and how to switch each.
        backbone: The class that holds its layers and makes their masks, if it takes any masks.
        attention: None unless it is a hybrid, whose attention must keep documents apart too.
        drops_kwargs: Its classes whose `forward` does not pass keyword arguments on.
        has_zero_centred_norm: Whether its norm with no gate multiplies by 1 + weight.
    """

    name: str
    model_type: str
    mixers: Mapping[str, MixerKind]
    backbone: str | None = "Model"
    attention: AttentionKind | None = field(default_factory=AttentionKind)
    drops_kwargs: tuple[str, ...] = ()
    has_zero_centred_norm: bool = False

    @property
    def module(self) -> str:
        return f"transformers.models.{self.model_type}.modeling_{self.model_type}"

    @property
    def hooks(self) -> dict[str, Replacement]:
        return {name: each for kind in self.mixers.values() for name, each in kind.hooks.items()}

    @property
    def roles(self) -> dict[str, Role]:
        """The classes that `accelerate` changes, by name. A family has only some of them."""
        classes: dict[Role, Iterable[str]] = {
            "dense": _DENSE,
            "layer": self.drops_kwargs,
            "mixer": self.mixers,
            "norm": _NORMS,
        }
        if self.backbone is not None:
            classes |= {"backbone": [self.backbone], "head": _HEADS}
        return {self.name + each: role for role, names in classes.items() for each in names}


_NORMS = ("RMSNorm", "RMSNormGated", "TextRMSNorm", "TextRMSNormGated")
_DENSE = ("MLP", "TextMLP", "Attention", "TextAttention")
_HEADS = ("ForCausalLM", "ForConditionalGeneration")

_MAMBA1 = MixerKind(forward=mamba1.make_forward())
_MAMBA1_WITH_NORMS = MixerKind(forward=mamba1.make_forward(has_norms=True))
_MAMBA1_WITH_HEADS = MixerKind(forward=mamba1.make_forward(has_heads=True))
_MAMBA2 = MixerKind(wrapper=mamba2.call_mixer, hooks=mamba2.HOOKS)
_SCALED_MAMBA2 = replace(_MAMBA2, wrapper=partial(mamba2.call_mixer, can_fuse=False))
_INTERLEAVED_DELTA_NET = MixerKind(wrapper=delta.call_mixer, hooks=delta.GATED_DELTA_NET_HOOKS)
_DELTA_NET = replace(
    _INTERLEAVED_DELTA_NET, wrapper=partial(delta.call_mixer, layout=delta.QWEN3_5)
)
_OLMO_DELTA_NET = replace(_DELTA_NET, wrapper=partial(delta.call_mixer, layout=delta.OLMO))
_KDA = MixerKind(wrapper=delta.call_mixer, hooks=delta.KDA_HOOKS)
_CONV = MixerKind(wrapper=conv.call_mixer, hooks=conv.HOOKS)
_DYNAMIC_CONV = MixerKind(wrapper=conv.call_mixer, hooks=dynamic_conv.HOOKS)
_NGRAMS = MixerKind(wrapper=ngrams.call_layer, methods={"_short_conv": ngrams.short_conv})

_PURE_MAMBA: dict[str, Any] = {"attention": None, "drops_kwargs": ("ForCausalLM", "Model")}
_QWEN: dict[str, Any] = {"backbone": "TextModel", "has_zero_centred_norm": True}
_QWEN4_MOE = {"TextGatedDeltaNet": _DELTA_NET, "TextPLELayer": _NGRAMS}
_INKLING2 = {"ShortConvolution": _CONV, "DynamicShortConvolution": _DYNAMIC_CONV}
_BIASED = AttentionKind(has_distance_bias=True)

FAMILIES = (
    Family("Mamba", "mamba", {"Mixer": _MAMBA1}, **_PURE_MAMBA),
    Family("FalconMamba", "falcon_mamba", {"Mixer": _MAMBA1_WITH_NORMS}, **_PURE_MAMBA),
    Family(
        "Jamba", "jamba", {"MambaMixer": _MAMBA1_WITH_NORMS}, drops_kwargs=("MambaDecoderLayer",)
    ),
    Family("Zamba", "zamba", {"MambaMixer": _MAMBA1_WITH_HEADS}),
    Family("Mamba2", "mamba2", {"Mixer": _MAMBA2}, attention=None),
    Family("Bamba", "bamba", {"Mixer": _MAMBA2}),
    Family("FalconH1", "falcon_h1", {"Mixer": _SCALED_MAMBA2}),
    Family("GraniteMoeHybrid", "granitemoehybrid", {"MambaLayer": _MAMBA2}),
    Family("NemotronH", "nemotron_h", {"Mamba2Mixer": _MAMBA2}),
    Family("Zamba2", "zamba2", {"MambaMixer": _MAMBA2}),
    Family(
        "Qwen3Next",
        "qwen3_next",
        {"GatedDeltaNet": _INTERLEAVED_DELTA_NET},
        has_zero_centred_norm=True,
    ),
    Family("Qwen3_5", "qwen3_5", {"GatedDeltaNet": _DELTA_NET}, **_QWEN),
    Family("Qwen3_5Moe", "qwen3_5_moe", {"GatedDeltaNet": _DELTA_NET}, **_QWEN),
    Family("Qwen4", "qwen4", {"TextGatedDeltaNet": _DELTA_NET}, **_QWEN),
    Family("Qwen4Moe", "qwen4_moe", _QWEN4_MOE, **_QWEN),
    Family("Qwen4Exp", "qwen4_exp", _QWEN4_MOE, **_QWEN),
    Family("OlmoHybrid", "olmo_hybrid", {"GatedDeltaNet": _OLMO_DELTA_NET}),
    Family("LaraMini", "lara_mini", {"GatedDeltaNet": _DELTA_NET}),
    Family("KimiLinear", "kimi_linear", {"DeltaAttention": _KDA}),
    Family("Glm5Next", "glm5_next", {"TextLinearAttention": _KDA}, "TextModel"),
    Family("BailingHybrid", "bailing_hybrid", {"DeltaAttention": _KDA}),
    Family("Lfm2", "lfm2", {"ShortConv": _CONV}),
    Family("Lfm2Moe", "lfm2_moe", {"ShortConv": _CONV}),
    Family("Lfm3", "lfm3", {"ShortConv": _CONV}),
    Family("LiquidCodec", "liquid_codec", {"ShortConv": _CONV}, backbone=None),
    Family(
        "Inkling",
        "inkling",
        {"ShortConvolution": _CONV},
        "TextModel",
        AttentionKind(has_distance_bias=True, scales_by_index=True),
        drops_kwargs=("DecoderLayer",),
    ),
    Family("Inkling2", "inkling2", _INKLING2, "TextModel", _BIASED),
    Family("Inkling2Loop", "inkling2_loop", _INKLING2, "TextModel", _BIASED),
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
    def mixer_kind(self) -> MixerKind:
        return self.family.mixers[self.base.__name__.removeprefix(self.family.name)]

    @property
    def replaces_forward(self) -> bool:
        """Whether our `forward` computes the result itself, and so suits no user's subclass."""
        is_replaced_mixer = self.role == "mixer" and self.mixer_kind.forward is not None
        return is_replaced_mixer or self.role == "norm"

    @property
    def drops_kwargs(self) -> bool:
        return self.base.__name__.removeprefix(self.family.name) in self.family.drops_kwargs


def find(cls: type[Any]) -> Match | None:
    """The class in the table that `cls` is or derives from."""
    # Our subclasses can have the name and module of their base, which must be found first.
    for base in reversed(cls.__mro__):
        if entry := _BY_CLASS.get((base.__module__, base.__name__)):
            return Match(base, *entry)
    return None
