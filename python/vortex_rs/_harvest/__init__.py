"""Runs a transformers model over texts, and saves its activations as shards.

Other packages use only the names below. Importing this does not import torch.
"""

from vortex_rs._harvest.files import FORMATS
from vortex_rs._harvest.run import DTYPES, Step, harvest

# The public module, by which pickles name it.
harvest.__module__ = "vortex_rs.shards"

__all__ = ["DTYPES", "FORMATS", "Step", "harvest"]
