"""Names in the folder of a harvest, which `harvest` writes and the other commands recognise."""

import re

# This marker is present from before the first shard is written until after the last.
UNFINISHED = ".vortex-rs-unfinished"
# An index into `hidden_states`, or a module's name.
LAYER_FOLDER = re.compile(r"layer-(\d+|[^\W\d][\w.-]*)")
SHARD_FILE = re.compile(r"shard-\d{5,}\.safetensors")
