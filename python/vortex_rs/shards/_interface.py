"""All that `_harvest`, `_report` and `cli` may use of this package, besides its public names."""

from vortex_rs.shards._corpus import find_corpus
from vortex_rs.shards._errors import ShardError, error_context, reading
from vortex_rs.shards._formats import FORMATS, arrow, open_file
from vortex_rs.shards._formats.base import CLEANED_BY
from vortex_rs.shards._harvest_folder import LAYER_FOLDER, SHARD_FILE, UNFINISHED
from vortex_rs.shards._manifest import is_cleaned
from vortex_rs.shards._matching import for_measuring
from vortex_rs.shards._origins import match_origins
from vortex_rs.shards._paths import Paths, as_paths, natural_sorted, visible_files
from vortex_rs.shards._roles import ROLES
from vortex_rs.shards._runner import Progress, no_progress
from vortex_rs.shards._shard import Piece, Shard

__all__ = [
    "CLEANED_BY",
    "FORMATS",
    "LAYER_FOLDER",
    "ROLES",
    "SHARD_FILE",
    "UNFINISHED",
    "Paths",
    "Piece",
    "Progress",
    "Shard",
    "ShardError",
    "arrow",
    "as_paths",
    "error_context",
    "find_corpus",
    "for_measuring",
    "is_cleaned",
    "match_origins",
    "natural_sorted",
    "no_progress",
    "open_file",
    "reading",
    "visible_files",
]
