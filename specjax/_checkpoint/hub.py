"""Finds a hub model's files, in the local cache where possible and else by downloading them."""

import contextlib
import json
from pathlib import Path

_TIMEOUT_SECONDS = 10


class UnreachableError(ConnectionError):
    """A file is not in the cache, and the hub cannot be asked for it."""


class Repository:
    """One commit of a model on the Hugging Face hub: the cached one, or else the newest.

    This reads the cache's folders itself, because importing the hub's client takes half a second
    and the client asks the network even about files that it has.
    """

    def __init__(self, name: str) -> None:
        try:
            from huggingface_hub import constants
        except ImportError:
            raise ImportError(
                f"{name!r} is not a folder, and loading from the hub needs huggingface_hub:"
                " install specjax with its [hub] extra"
            ) from None
        self._name = name
        self._cache = Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))
        main = self._cache / "refs" / "main"
        self._commit = main.read_text().strip() if main.is_file() else None
        self._listing: set[str] | OSError | None = None

    @property
    def is_cached(self) -> bool:
        """Whether some of the model has been downloaded."""
        return self._commit is not None

    def has(self, filename: str) -> bool:
        """Whether the model has this file. Downloads nothing."""
        if self._cached("snapshots", filename):
            return True
        if self._cached(".no_exist", filename):
            return False
        if (listing := self._cached_listing()) is not None:
            return filename in listing
        if filename in self._list():
            return True
        self._record_absence(filename)
        return False

    def fetch(self, filename: str) -> Path:
        """The local path of a file that the model has."""
        if path := self._cached("snapshots", filename):
            return path
        from huggingface_hub import hf_hub_download

        # Without a network this fails at once, where a download would retry for half a minute.
        self._list()
        try:
            path = Path(hf_hub_download(self._name, filename, revision=self._commit))
        except Exception as error:
            raise self._explain(error, f"download {filename} of") from error
        # Every later file must come from the same commit, even if the branch moves meanwhile.
        self._commit = path.parents[len(Path(filename).parts) - 1].name
        return path

    def _cached(self, folder: str, filename: str) -> Path | None:
        if self._commit is None:
            return None
        path = self._cache / folder / self._commit / filename
        return path if path.is_file() else None

    def _cached_listing(self) -> set[str] | None:
        """The list of files that newer clients leave behind when they download a whole model."""
        try:
            return set(
                json.loads((self._cache / f"trees/{self._commit}.json").read_bytes())["files"]
            )
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def _list(self) -> set[str]:
        """The model's files. The hub is asked once, so a dead network costs one timeout."""
        from huggingface_hub import model_info

        if self._listing is None:
            try:
                info = model_info(self._name, revision=self._commit, timeout=_TIMEOUT_SECONDS)
                self._listing = {sibling.rfilename for sibling in info.siblings or ()}
            except Exception as error:
                self._listing = self._explain(error, "look up")
                self._listing.__cause__ = error
        if isinstance(self._listing, OSError):
            raise self._listing
        return self._listing

    def _record_absence(self, filename: str) -> None:
        """Leaves the marker that the hub's client would, so that the next run need not ask."""
        if self._commit is None:
            return
        marker = self._cache / ".no_exist" / self._commit / filename
        with contextlib.suppress(OSError):  # A shared cache may be read-only.
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()

    def _explain(self, error: Exception, action: str) -> OSError:
        """One line for a client error, whose classes depend on the HTTP library of its release."""
        from huggingface_hub import constants, errors

        name = repr(self._name)
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            return PermissionError(f"{name} is gated: accept its terms on the hub and set HF_TOKEN")
        if status in (401, 403, 404) and not self.is_cached:
            return FileNotFoundError(
                f"{name} is neither a folder nor a model on the hub (HTTP {status});"
                " if it is private, set HF_TOKEN"
            )
        if isinstance(error, OSError) and error.errno and error.filename:
            return OSError(f"cannot {action} {name}: {error}")
        if constants.HF_HUB_OFFLINE:
            reason = "HF_HUB_OFFLINE is set"
        elif status is not None:
            reason = f"the hub answered HTTP {status}"
        else:
            detail = str(error).partition("\n")[0] or type(error).__name__
            reason = f"the hub cannot be reached ({detail})"
        if self.is_cached:
            return UnreachableError(f"{name} is only partly downloaded, and {reason}")
        return UnreachableError(f"{name} is neither a folder nor a downloaded model, and {reason}")
