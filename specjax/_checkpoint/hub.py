"""Finds a hub model's files, in the local cache where possible and else by downloading them."""

import contextlib
from pathlib import Path

_TIMEOUT = 10  # seconds


class UnreachableError(ConnectionError):
    """A file is not in the cache, and the hub cannot be asked for it."""


class Repository:
    """One commit of a model on the Hugging Face hub: the cached one of a revision, or its newest.

    The cache is tried first, because `hf_hub_download` asks the hub even about a cached file.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        try:
            import huggingface_hub.errors
        except ImportError:
            raise ImportError(
                f"{name!r} is not a folder, and loading from the hub needs huggingface_hub:"
                " install specjax with its [hub] extra"
            ) from None
        self._client, self._name = huggingface_hub, name
        self._revision = revision  # replaced by its commit, once a file has shown which that is
        self._is_cached = False
        self._listing: set[str] | OSError | None = None
        # Every download starts with one of these, so they tell which commit is cached.
        for filename in ("config.json", "tokenizer.json"):
            self._look_in_cache(filename)
        if revision is None and not self._is_cached:
            self._fall_back_on_snapshot()

    @property
    def is_cached(self) -> bool:
        """Whether some of the model has been downloaded."""
        return self._is_cached

    def has(self, filename: str) -> bool:
        """Whether the model has this file. Downloads nothing."""
        if (cached := self._look_in_cache(filename)) is not None:
            return isinstance(cached, Path)
        # Newer clients store the list of files when they download a whole model.
        with contextlib.suppress(Exception):  # an older client, or no such list
            files = self._client.get_cached_repo_tree(self._name, revision=self._revision)
            return any(file.path == filename for file in files)
        if filename in self._list():
            return True
        # A download that fails makes the client cache the absence, so the next run need not ask.
        with contextlib.suppress(Exception):
            self._client.hf_hub_download(self._name, filename, revision=self._revision)
        return False

    def files(self) -> set[str]:
        """The names of all its files. The hub is asked."""
        return self._list()

    def cached_files(self) -> set[str]:
        """The names of the files that have been downloaded."""
        try:
            found = self._client.snapshot_download(
                self._name, revision=self._revision, local_files_only=True, allow_patterns=[]
            )
        except (OSError, ValueError):  # nothing is cached, or `_list` will report a bad id
            return set()
        folder = Path(found)
        self._revision, self._is_cached = folder.name, True
        return {p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()}

    def fetch(self, filename: str) -> Path:
        """The local path of a file that the model has."""
        if isinstance(cached := self._look_in_cache(filename), Path):
            return cached
        # Without a network this fails at once, where a download would retry for half a minute.
        self._list()
        try:
            path = self._client.hf_hub_download(self._name, filename, revision=self._revision)
        except Exception as error:
            raise self._explain(error, f"download {filename} of") from error
        return self._pin_commit(Path(path), filename)

    def _fall_back_on_snapshot(self) -> None:
        """A download by commit hash records no branch. Offline, the latest such one is used."""
        cache = Path(
            self._client.constants.HF_HUB_CACHE, f"models--{self._name.replace('/', '--')}"
        )
        snapshots = [path for path in cache.glob("snapshots/*") if any(path.glob("*"))]
        if not snapshots or (cache / "refs" / "main").exists():
            return
        with contextlib.suppress(OSError):  # `_list` raises it again when a file is asked for.
            self._list()
        if isinstance(error := self._listing, UnreachableError):
            self._revision = max(snapshots, key=lambda path: path.stat().st_mtime_ns).name
            self._is_cached = True
            self._listing = self._explain(error.__cause__, "look up")

    def _look_in_cache(self, filename: str) -> object:
        """The file's path, None if the cache knows nothing, or the client's marker of absence."""
        try:
            found = self._client.try_to_load_from_cache(
                self._name, filename, revision=self._revision
            )
        except ValueError:  # not a valid hub id, which `_list` reports
            return None
        return self._pin_commit(Path(found), filename) if isinstance(found, str) else found

    def _pin_commit(self, path: Path, filename: str) -> Path:
        """Makes every later file come from this file's commit, even if the branch moves."""
        self._revision = path.parents[len(Path(filename).parts) - 1].name
        self._is_cached = True
        return path

    def _list(self) -> set[str]:
        """The model's files. The hub is asked once, so a dead network costs one timeout."""
        if self._listing is None:
            try:
                info = self._client.model_info(
                    self._name, revision=self._revision, timeout=_TIMEOUT
                )
                self._listing = {sibling.rfilename for sibling in info.siblings or ()}
            except Exception as error:
                self._listing = self._explain(error, "look up")
                self._listing.__cause__ = error
        if isinstance(self._listing, OSError):
            raise self._listing
        return self._listing

    def _explain(self, error: BaseException | None, action: str) -> OSError:
        """One line for a client error, whose classes depend on the HTTP library of its release."""
        name = repr(self._name)
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, self._client.errors.GatedRepoError):
            return PermissionError(f"{name} is gated: accept its terms on the hub and set HF_TOKEN")
        if isinstance(error, self._client.errors.RevisionNotFoundError):
            return FileNotFoundError(f"{name} has no revision {self._revision!r}")
        if status in (401, 403, 404) and not self.is_cached:
            return FileNotFoundError(
                f"{name} is neither a folder nor a model on the hub (HTTP {status});"
                " if it is private, set HF_TOKEN"
            )
        if isinstance(error, OSError) and error.errno and error.filename:
            return OSError(f"cannot {action} {name}: {error}")
        if self._client.constants.HF_HUB_OFFLINE:
            reason = "HF_HUB_OFFLINE is set"
        elif status is not None:
            reason = f"the hub answered HTTP {status}"
        else:
            detail = str(error).partition("\n")[0] or type(error).__name__
            reason = f"the hub cannot be reached ({detail})"
        if self.is_cached:
            return UnreachableError(f"{name} is only partly downloaded, and {reason}")
        if self._revision is not None:
            name += f" at revision {self._revision!r}"
        return UnreachableError(f"{name} is neither a folder nor a downloaded model, and {reason}")
