"""The blocks of an atlas. A block is one part of the prediction, such as position.

Each file here says how one block is fitted, applied and stored.
"""

from typing import NamedTuple

from vortex_rs.atlas._blocks.base import Block, Columns
from vortex_rs.atlas._blocks.covariates import Covariates
from vortex_rs.atlas._blocks.frequency import Frequency
from vortex_rs.atlas._blocks.offsets import Offsets
from vortex_rs.atlas._blocks.position import Position
from vortex_rs.atlas._blocks.prefixes import Prefixes
from vortex_rs.atlas._blocks.sinks import Sinks
from vortex_rs.atlas._blocks.tokens import Tokens


class Blocks(NamedTuple):
    """An atlas's blocks, in the order of their design columns and of their fields in a file."""

    position: Position
    frequency: Frequency
    covariates: Covariates
    token: Tokens
    sinks: Sinks
    prefixes: Prefixes
    offsets: Offsets


KINDS: dict[str, type[Block]] = dict(Blocks.__annotations__)
COLUMNS = {name: kind for name, kind in KINDS.items() if issubclass(kind, Columns)}
