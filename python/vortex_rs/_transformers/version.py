"""Refuses a release of transformers that is too old for `accelerate`.

The `hf` extra admits older ones, so that it can be installed beside SAELens.
"""

from vortex_rs._core.extras import needs

# The floor of the `accelerate` extra in pyproject.toml.
OLDEST = "5.27.1"


def check_transformers() -> None:
    with needs("accelerate"):
        import transformers

        # transformers depends on this package.
        from packaging.version import Version

    if Version(transformers.__version__) < Version(OLDEST):
        raise ImportError(
            f"accelerate needs transformers {OLDEST} or later, but {transformers.__version__} is "
            f"installed. Run pip install 'transformers>={OLDEST}'. If another package needs the "
            "older release, as SAELens may, use a separate environment",
            name="transformers",
        )
