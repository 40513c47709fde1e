"""An atlas inside a torch model: the code behind `Atlas.to_torch`, `attach` and `splice`.

`Nuisance`, the class that `to_torch` returns, is this package's only public name.
"""

from vortex_rs.atlas.torch.nuisance import Nuisance

# Pickles name a class by its module, and this one is public.
Nuisance.__module__ = __name__

__all__ = ["Nuisance"]
