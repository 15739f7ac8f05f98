"""Sources of drafts. None of them can change the output; a better one makes it come sooner."""

from specjax.drafters._dflash import DFlash
from specjax.drafters._draft_model import DraftModel
from specjax.drafters._eagle3 import Eagle3
from specjax.drafters._lookup import Lookup
from specjax.drafters._memory_file import load_memory, save_memory
from specjax.drafters._merge import Merge
from specjax.drafters._mtp import Mtp
from specjax.drafters._pretrained import from_pretrained
from specjax.drafters._recycle import Recycle

__all__ = [
    "DFlash",
    "DraftModel",
    "Eagle3",
    "Lookup",
    "Merge",
    "Mtp",
    "Recycle",
    "from_pretrained",
    "load_memory",
    "save_memory",
]
