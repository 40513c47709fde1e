"""The table of where each name in an older release's pickles is today.

A pickle names a class or function by its module, and `pickle.load` imports that module and looks
the name up in it. Older releases wrote private names, which have since moved or gone. Importing
this file adds an import hook that answers those lookups from `MOVED`, whether or not the old module
still exists. The hook imports nothing until a pickle asks for a name.

A name that its old module still defines is found there, and its row has no effect.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_RECORD = "vortex_rs._migrations.atlas:Record"


def _in_root(*names: str) -> dict[str, str]:
    return {name: f"vortex_rs:{name}" for name in names}


def _in_mamba(*names: str) -> dict[str, str]:
    return {name: f"vortex_rs.mamba:{name}" for name in names}


def _in_compat(*names: str, **renamed: str) -> dict[str, str]:
    today = {name: name for name in names} | renamed
    return {old: f"vortex_rs.mamba.compat:{new}" for old, new in today.items()}


# {old module: {old name: "module:name" today}}. The target is the object itself, or a stand-in
# class in `_migrations` that converts the old state. Only names that a release wrote need a row.
MOVED: dict[str, dict[str, str]] = {
    # Errors.
    "vortex_rs._errors": {"RowError": "vortex_rs._core.errors:RowError"},
    "vortex_rs.shards._errors": {"ShardError": "builtins:ValueError"},
    "vortex_rs.shards._shard": {"ShardError": "builtins:ValueError"},
    # The public names of `shards`.
    "vortex_rs.shards._apply": {name: f"vortex_rs.shards:{name}" for name in ("Applied", "apply")},
    "vortex_rs.shards._fit": {"fit": "vortex_rs.shards:fit"},
    "vortex_rs.shards._harvest": {"harvest": "vortex_rs.shards:harvest"},
    "vortex_rs.shards._harvest.run": {"harvest": "vortex_rs.shards:harvest"},
    "vortex_rs.shards._outliers": {"OutlierWarning": "builtins:UserWarning"},
    "vortex_rs.shards._report": {"report": "vortex_rs.shards:report"},
    "vortex_rs.shards._score": {"score": "vortex_rs.shards:score"},
    # The root package's public classes and functions.
    "vortex_rs._scan": _in_root("selective_scan"),
    "vortex_rs._threads": _in_root("get_num_threads", "set_num_threads"),
    "vortex_rs.atlas._atlas": _in_root("Atlas") | {"Support": _RECORD},
    "vortex_rs.atlas._config": _in_root("AtlasConfig"),
    "vortex_rs.atlas._evaluation": _in_root("Evaluation"),
    "vortex_rs.atlas._design": _in_root("nuisance_design") | {"Spread": _RECORD},
    "vortex_rs.atlas._fitter": _in_root("AtlasFitter", "fit_atlas"),
    "vortex_rs.atlas._ols": _in_root("OlsFit", "fit_ols", "solve_symmetric"),
    # The parts of a pickled fitter or atlas.
    "vortex_rs.atlas._blocks.base": {"Setup": _RECORD},
    "vortex_rs.atlas._blocks.covariates": {"Covariates": _RECORD},
    "vortex_rs.atlas._blocks.frequency": {"Frequency": _RECORD},
    "vortex_rs.atlas._blocks.position": {"Position": _RECORD},
    "vortex_rs.atlas._tally": {"Layout": _RECORD, "Part": _RECORD, "Tally": _RECORD},
    "vortex_rs.atlas._tokens": {
        "Chosen": "vortex_rs._migrations.atlas:Chosen",
        "Vocabulary": _RECORD,
    },
    # The module that `Atlas.to_torch` returns.
    "vortex_rs.torch._atlas.nuisance": {"Nuisance": "vortex_rs.atlas.torch:Nuisance"},
    "vortex_rs.torch._atlas.terms": {
        name: f"vortex_rs._migrations.atlas:{name}"
        for name in ("Given", "Lookup", "Powers", "Waves")
    },
    # The stand-ins for mamba_ssm. A user's module may hold one of the functions as an attribute.
    "vortex_rs.mamba._accelerate": _in_mamba("accelerate"),
    "vortex_rs.mamba._conv": _in_mamba("causal_conv1d_fn", "causal_conv1d_update")
    | _in_compat("causal_conv1d_varlen_states"),
    "vortex_rs.mamba._extensions": _in_compat(
        **{name: f"selective_scan_cuda_{name}" for name in ("fwd", "bwd", "core_fwd", "core_bwd")}
    ),
    "vortex_rs.mamba._inner": _in_compat("mamba_inner_fn"),
    "vortex_rs.mamba._install": _in_mamba("install"),
    "vortex_rs.mamba._nn.backbone": _in_compat("MixerModel", "create_block", "init_weights"),
    "vortex_rs.mamba._nn.block": _in_mamba("Block") | _in_compat("BlockWithoutMlp", "GatedMLP"),
    "vortex_rs.mamba._nn.files": _in_compat("load_config_hf", "load_state_dict_hf"),
    "vortex_rs.mamba._nn.gated_norm": _in_compat(
        "layernorm_fn", "rmsnorm_fn", LayerNorm="LayerNormGated", RMSNorm="RMSNormGated"
    ),
    "vortex_rs.mamba._nn.generation": _in_compat("GenerateOutput", "GenerationMixin"),
    "vortex_rs.mamba._nn.language_model": _in_mamba("MambaConfig", "MambaLMHeadModel")
    | _in_compat("CausalLMOutput"),
    "vortex_rs.mamba._nn.mamba": _in_mamba("Mamba"),
    "vortex_rs.mamba._nn.mamba2": _in_mamba("Mamba2"),
    "vortex_rs.mamba._nn.norm": _in_mamba("RMSNorm") | _in_compat("layer_norm_fn", "rms_norm_fn"),
    "vortex_rs.mamba._nn.states": _in_mamba("InferenceParams"),
    "vortex_rs.mamba._scan": _in_mamba("selective_scan_fn", "selective_state_update")
    | _in_compat("selective_scan_ref"),
    "vortex_rs.mamba._ssd": _in_mamba(
        "mamba_chunk_scan_combined", "mamba_split_conv1d_scan_combined"
    ),
    # Accelerated transformers models.
    "vortex_rs.mamba._hooks": {"_rebuild": "vortex_rs._migrations.mamba:rebuild_hook"},
    "vortex_rs.mamba._mixers": {
        name: f"vortex_rs._migrations.mamba:{name}"
        for name in ("MambaMixer", "FalconMambaMixer", "JambaMambaMixer", "ZambaMambaMixer")
    },
    "vortex_rs.mamba._norms": {
        family + norm: f"vortex_rs._migrations.mamba:{family}{norm}"
        for families, norms in (
            ("Mamba FalconMamba Jamba Zamba", "RMSNorm"),
            ("Mamba2 Bamba FalconH1 GraniteMoeHybrid NemotronH Zamba2", "RMSNorm RMSNormGated"),
        )
        for family in families.split()
        for norm in norms.split()
    },
    "vortex_rs.mamba._packing": {"_pack": "vortex_rs._migrations.mamba:pre_hook"},
}
# Importing an old module imports its package first, which may be gone too.
_PACKAGES = {module.rpartition(".")[0] for module in MOVED}


class _Finder:
    """Gives each module in `MOVED` its old names, and makes up the modules that are gone."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # `target` is set by `importlib.reload`, which keeps the module and so its old names.
        if (name not in MOVED and name not in _PACKAGES) or target is not None:
            return None
        finders = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
        specs = (finder.find_spec(name, path) for finder in finders if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None) or ModuleSpec(name, None, is_package=True)
        if name in MOVED:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Creates a module that has the old names, then hands it to the module's own loader, if any."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        def look_up(name: str) -> Any:
            if name not in MOVED[spec.name]:
                raise AttributeError(f"module {spec.name!r} has no attribute {name!r}")
            module, _, attribute = MOVED[spec.name][name].partition(":")
            return getattr(importlib.import_module(module), attribute)

        created = ModuleType(spec.name)
        vars(created)["__getattr__"] = look_up
        spec.loader = self._loader or self  # type: ignore[assignment]
        return created

    def exec_module(self, module: ModuleType) -> None:
        """A module that is gone has no code to run."""


sys.meta_path.insert(0, _Finder())
