"""Converts older releases' atlas files and pickles to today's plain data.

The first release is commit 983bbde, and the second is 015629e. Their pickles name private classes.
`names.py` maps each to a `Record`, unless a class of that name still exists, in which case `pickle`
fills that class with the old attributes. So the functions here read attributes and call no method
of a private Python class.
"""

from typing import Any

from vortex_rs._core.pickles import State

# The settings that the second release added, with the values that leave token effects off.
_EFFECTS_OFF = {"token_effects": 0, "token_shrinkage": 1.0}


class Record:
    """Stands in for an old private class. `pickle` fills it with that class's attributes."""


class Chosen:
    """Stands in for the set of tokens with an effect, which was pickled as a constructor call."""

    def __init__(self, ids: Any) -> None:
        self.ids = ids


class Waves(Record):
    """This class and the next three stand in for the submodules of `Atlas.to_torch`'s result."""

    kind = "waves"


class Powers(Record):
    kind = "powers"


class Given(Record):
    kind = "given"


class Lookup(Record):
    kind = "lookup"


def fields_from_version_1(fields: State) -> State:
    """Today's fields for those of a version 1 atlas file, which has no token effects.

    That version left the two settings of token effects out of `config`, and kept a
    `token_shrinkage` other than the default in `unused_config`.
    """
    found = dict(fields)
    found["config"] = _EFFECTS_OFF | found["config"] | found.pop("unused_config", {})
    return found


def evaluation_fields(fields: State) -> State:
    """An `Evaluation` that does not name its measure of frequency took it between bins' means."""
    return {"frequency_measure": "bin means"} | fields


def fields_to_fingerprint(fields: State) -> State:
    """An atlas's fields in the form and order in which the releases hashed them.

    `apply` recognises its finished files by the atlas's fingerprint, so that must never change. For
    an atlas without token effects, it is the hash of the fields of a version 1 file.
    """
    if fields["config"]["token_effects"]:
        return fields
    found = {}
    for name, value in fields.items():
        found[name] = value
        if name == "config":
            found[name] = {key: value[key] for key in value if key not in _EFFECTS_OFF}
            if value["token_shrinkage"] != _EFFECTS_OFF["token_shrinkage"]:
                found["unused_config"] = {"token_shrinkage": value["token_shrinkage"]}
    return found


def config_state(state: State) -> State:
    return _EFFECTS_OFF | state


def atlas_state(state: State) -> State:
    """The first release pickled an atlas's attributes, and the second the contents of its file."""
    if "_support" not in state:
        return state | {"fields": fields_from_version_1(state["fields"])}
    fields = state | vars(state["_support"])
    names = ("coefficients", "per_dim_absorbed", "sink_means", "sink_counts")
    arrays = {name: fields.pop(name) for name in names}
    if fields["vocabulary"] is not None:
        arrays["token_log_frequency"] = fields["vocabulary"].log_frequency
    blocks = ("position", "frequency", "covariates")
    fields["absorbed_by_block"] = dict(zip(blocks, fields["_block_shares"], strict=True))
    fields["config"] = vars(fields["config"])
    fields["log_frequency"] = fields["frequency"] and vars(fields["frequency"])
    return {"fields": fields, "arrays": arrays}


def fitter_state(state: State) -> State:
    """Both releases' fitters kept every row, so they continue with `max_norm=None`."""
    if is_first_release := "_config" in state:
        config, vocabulary, effects = state["_config"], state["_vocabulary"], None
    else:
        setup = state["_setup"]
        config, vocabulary, effects = setup.config, setup.vocabulary, setup.chosen
    return {
        "config": config,
        "token_log_frequency": None if vocabulary is None else vocabulary.log_frequency,
        "effect_token_ids": None if effects is None else effects.ids,
        "outlier_rule": {"max_norm": None, "limits": None, "is_implicit": True},
        "stats": state["_tally"] and _stats(state["_tally"], is_first_release),
        "token_sums": state.get("_sums"),
    }


def _stats(tally: Any, is_first_release: bool) -> State:
    old = tally.layout
    if is_first_release:
        widths = {"position": old.fourier, "frequency": old.degree, "covariates": old.n_covariates}
    else:
        widths = old.widths

    def stratum(part: Any) -> State:
        if is_first_release:
            fitted, spread = part.positions, part.frequency
        else:
            fitted, spread = part.blocks["position"].fitted, part.blocks["frequency"].spread
        fields = {
            "seen_positions": (0, 0),
            "fitted_positions": fitted,
            "log_frequency": spread and vars(spread),
            "n_covariates": widths["covariates"],
        }
        moments = part.moments.__getnewargs__()
        return {"fields": fields, "arrays": {}, "moments": moments, "norms": []}

    # Stratum 0 has the rows past the possible sinks, and stratum 1 those of position 0.
    parts = enumerate((tally.body, tally.undecided))
    return {
        "layout": {"dims": old.dims, "widths": widths, "has_positions": old.has_positions},
        "seen_positions": tally.seen,
        "strata": {number: stratum(part) for number, part in parts if part is not None},
        "sinks": {position: sink.__getnewargs__() for position, sink in tally.sinks.items()},
    }


def nuisance_state(state: State) -> State:
    """The second release pickled the module's own submodules, and recorded no gaps in positions."""
    modules = dict(state["_modules"])
    terms = [modules.pop("waves"), *modules.pop("terms")._modules.values()]
    return {
        "module": state | {"_modules": modules, "gaps": ()},
        "terms": [(term.kind, vars(term)) for term in terms],
    }
