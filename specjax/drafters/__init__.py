"""Sources of drafts. None of them can change the output; a better one makes it come sooner."""

from specjax.drafters._draft_model import DraftModel
from specjax.drafters._lookup import Lookup
from specjax.drafters._merge import Merge
from specjax.drafters._recycle import Recycle

__all__ = ["DraftModel", "Lookup", "Merge", "Recycle"]
