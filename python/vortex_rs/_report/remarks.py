"""Suggests token effects when cleaning leaves much of the variance that goes with frequency."""

from vortex_rs.atlas._distributed import Atlas, Evaluation

# The share of the variance above which the remaining frequency is worth a remark.
_THRESHOLD = 0.005


def advice(atlas: Atlas, evaluation: Evaluation) -> str | None:
    left, effects = evaluation.after["frequency"], atlas.config.token_effects
    if effects == "all" or not left > _THRESHOLD:
        return None
    return (
        f"{left:.1%} of the variance still goes with token frequency. "
        f"{'More token' if effects else 'Token'} effects (--token-effects "
        f"{'all' if effects else 1000}) remove nearly all of that, along with the tokens' identity"
    )
