"""All that `_harvest` may use of this package.

These names are not in `__init__.py` because they need transformers, and `Atlas.to_torch` does not.
"""

from vortex_rs.atlas.torch.digest import digest
from vortex_rs.atlas.torch.inference import inference
from vortex_rs.atlas.torch.site import Stack, checked_layer

__all__ = ["Stack", "checked_layer", "digest", "inference"]
