"""What is known of where an atlas came from. None of it changes a prediction."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Self

from vortex_rs._migrations.atlas import evaluation_fields
from vortex_rs.atlas._evaluation import Evaluation
from vortex_rs.atlas._identity import Digest, ModelIdentity, public_name


@dataclass(frozen=True)
class Provenance:
    model: str | None = None
    digest: Digest | None = None
    # An index into the model's `hidden_states`, a module's name, or that name and ":input".
    layer: int | str | None = None
    # The name of the place in the model, in a SAELens cache.
    hook: str | None = None
    # True if the rows were `apply`'s own output.
    cleaned: bool | None = None
    # The tokens whose rows were left out of the fit.
    excluded_tokens: tuple[int, ...] | None = None
    # The norm above which rows were left out of the fit.
    outlier_threshold: float | None = None
    # The share of sequences that was kept out of the fit, and the result on them.
    holdout: float | None = None
    held_out: Evaluation | None = None

    @property
    def identity(self) -> ModelIdentity:
        return ModelIdentity(self.model, self.digest)

    @property
    def description(self) -> str:
        """For an error's message, such as "raw activations of gpt2, layer 3"."""
        layer = None if self.layer is None else f"layer {self.layer}"
        known = ", ".join(filter(None, (self.model, layer, self.hook)))
        return f"{'cleaned' if self.cleaned else 'raw'} activations" + f" of {known}" * bool(known)

    def differs_from(self, other: "Provenance") -> bool:
        """Whether only one side is cleaned, or the model, layer or hook is known to differ."""
        places = ((self.layer, other.layer), (self.hook, other.hook))
        return (
            self.identity.differs_from(other.identity)
            or bool(self.cleaned) != bool(other.cleaned)
            or any(None not in pair and pair[0] != pair[1] for pair in places)
        )

    def fields(self) -> dict[str, Any]:
        """Those that are known, for JSON, which has no NaN."""
        found = {name: value for name, value in asdict(self).items() if value is not None}
        for shares in _shares(found):
            shares.update({kind: None for kind, share in shares.items() if math.isnan(share)})
        return found

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        """Ignores any that a later release has added."""
        known = {name: fields.get(name) for name in vars(cls())}
        known["model"] = known["model"] and public_name(known["model"])
        known["excluded_tokens"] = tuple(known["excluded_tokens"] or ()) or None
        if known["held_out"] is not None:
            found = evaluation_fields(known["held_out"])
            before, after = (
                {kind: math.nan if share is None else share for kind, share in shares.items()}
                for shares in _shares(known)
            )
            known["held_out"] = Evaluation(
                found["absorbed"], before, after, found["n_rows"], found["frequency_measure"]
            )
        return cls(**known)


def _shares(fields: dict[str, Any]) -> list[dict[str, Any]]:
    return (
        [fields["held_out"][when] for when in ("before", "after")] if "held_out" in fields else []
    )
