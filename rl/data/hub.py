"""A data set on the Hugging Face hub, pinned to one commit."""

import json
import logging
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import quote, unquote

import httpx
from huggingface_hub import HfApi, cached_assets_path
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

from lockstep.rl.data.spec import OnHub
from lockstep.rl.errors import UserError
from lockstep.rl.files import write_file
from lockstep.rl.images.decoding import BadImage

log = logging.getLogger(__name__)

TIMEOUT = 20.0


@dataclass(frozen=True)
class Repository:
    repo: str
    commit: str
    names: list[str]

    @classmethod
    def open(cls, location: OnHub) -> "Repository":
        """List the data set's files, or take the last listing if the hub does not answer.

        The listing is kept because the cache alone cannot tell a whole split from the shards that were fetched.
        """
        repo = location.repo
        revision = unquote(location.revision or "main")
        with _reporting(repo):
            try:
                info = HfApi().dataset_info(repo, revision=revision, timeout=TIMEOUT)
            except RevisionNotFoundError:
                raise UserError(f"The data set {repo} has no revision {revision}.") from None
            except RepositoryNotFoundError:
                raise
            except (httpx.HTTPError, OSError):
                kept = _listing(repo, revision)
                if not kept.exists():
                    raise
                log.warning("The hub does not answer, so %s is read as it was last downloaded.", repo)
                return cls(repo, *json.loads(kept.read_text()))
        commit = str(info.sha)
        names = [file.rfilename for file in info.siblings or ()]
        with suppress(OSError):  # a cache may be read-only
            write_file(_listing(repo, revision), json.dumps([commit, names]))
        return cls(repo, commit, names)

    def fetch(self, name: str) -> Path:
        with _reporting(self.repo):
            return Path(HfApi().hf_hub_download(self.repo, name, repo_type="dataset", revision=self.commit))

    def fetch_beside(self, file: str, image: str) -> Path:
        """Download an image that a row of `file` names. Someone else's data set cannot name a file on this machine."""
        name = posixpath.normpath(posixpath.join(posixpath.dirname(file), image))
        if name not in self._known_names:
            raise BadImage(f"is not among the files of {self.repo}. If it is in an archive, download and unpack that.")
        return self.fetch(name)

    @cached_property
    def _known_names(self) -> frozenset[str]:
        return frozenset(self.names)


def _listing(repo: str, revision: str) -> Path:
    return cached_assets_path("lockstep", repo, "listings") / f"{quote(revision, safe='')}.json"


@contextmanager
def _reporting(repo: str) -> Iterator[None]:
    """Turn the hub's errors into `UserError`."""
    try:
        yield
    except GatedRepoError:
        raise UserError(f"The data set {repo} is gated. Accept its terms on the hub and run `hf auth login`.") from None
    except RepositoryNotFoundError:
        fix = "Check the spelling; if it is private, run `hf auth login`."
        raise UserError(f"{repo} is neither a path here nor a data set on the hub. {fix}") from None
    except (httpx.HTTPError, HFValidationError, OSError) as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        fix = "Check the name and the connection, or download the files and give their path."
        raise UserError(f"{repo} is no path here, and the hub did not supply it ({reason}). {fix}") from None
