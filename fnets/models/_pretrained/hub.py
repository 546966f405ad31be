"""Finding the files of a pretrained model, in a folder or on the Hugging Face Hub."""

import copy
import functools
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, Self

from fnets.runtime import PathLike, import_extra, show

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_FIRST_FILES = ("config.json", "modules.json")  # Every model has one of them at its top.


class Repository:
    """A model's files. A folder that exists comes before a hub name.

    A hub's files are fetched when they are asked for, all from one commit.

    Attributes:
        commit: that commit, or None for a folder.
    """

    def __init__(self, source: PathLike, revision: str | None = None) -> None:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"A pretrained model is given by its hub name or its folder, but got {show(source)}.")
        path = Path(source).expanduser()
        self.name = f"'{os.fspath(source)}'"
        self._revision = revision
        self._folder = path.resolve() if source and path.is_dir() else None
        self.source = str(self._folder or source)
        self._subfolder = PurePosixPath()
        self._failures: list[str] = []  # Why downloads failed. Shared with what `inside` returns.
        if self._folder is None and path.is_file():
            raise ValueError(f"{self.name} is a file. Give the folder that holds config.json and model.safetensors.")
        if self._folder is None and not (isinstance(source, str) and _HUB_NAME.fullmatch(source)):
            raise FileNotFoundError(
                f"There is no folder {self.name}, and that is not a hub name such as "
                "'sentence-transformers/all-MiniLM-L6-v2'. Check the path."
            )
        if revision is not None and not (isinstance(revision, str) and revision):
            raise TypeError(f"revision must be a commit, a tag or a branch, as a string, but got {show(revision)}.")
        if revision is not None and self._folder is not None:
            raise ValueError(f"{self.name} is a folder, and only a model on the hub has a revision. Leave that out.")
        self.commit = self._resolve_commit() if self._folder is None else None

    def inside(self, subfolder: str) -> Self:
        """The same model, with file names relative to a subfolder."""
        inner = copy.copy(self)
        inner._subfolder = self._subfolder / subfolder
        return inner

    def unsupported(self, what: str) -> ValueError:
        """The error for a model that cannot run at all."""
        return ValueError(
            f"{self.name} has {what}, which fnets does not support. Choose a BERT, DistilBERT, RoBERTa, XLM-R, MPNet "
            "or ModernBERT encoder, such as 'sentence-transformers/all-MiniLM-L6-v2'. A GPT-2, Llama, Mistral, Qwen "
            "or T5 is a fnets.models.LanguageModel."
        )

    def cannot_apply(self, setting: str, file: str) -> ValueError:
        """The error for a setting that would change the model's results."""
        return ValueError(
            f"{self.name} has {setting} in its {file}, which fnets cannot apply. Choose another model, or train a new "
            "head on this one's encoder with Encoder.from_pretrained(name, published_head=False)."
        )

    def find(self, file: str) -> Path | None:
        """Where a file lies on this machine, or None if the model has none of that name."""
        file = str(self._subfolder / file)
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise ValueError(f"{self.name} refers to {show(file)}, which lies outside it. Correct that file name.")
        if self._folder is not None:
            if (self._folder / file).is_file():
                return self._folder / file
            return None
        known = self._hub().try_to_load_from_cache(self.source, file, revision=self.commit)
        if isinstance(known, str):
            return Path(known)
        if known is not None:  # The cache also remembers which files a model lacks.
            return None
        if self._listed_files is not None and file not in self._listed_files:
            return None
        return self._download(file, self.commit)

    def _hub(self) -> Any:
        return import_extra("huggingface_hub", "hub", f"There is no folder {self.name}, and downloading a model")

    def _resolve_commit(self) -> str:
        """The commit that the revision stands for in the cache, or else on the hub. It names its files' folder."""
        if self._revision is not None and _COMMIT.fullmatch(self._revision):
            return self._revision
        for file in _FIRST_FILES:
            known = self._hub().try_to_load_from_cache(self.source, file, revision=self._revision)
            if isinstance(known, str):
                return Path(known).parent.name
        for file in _FIRST_FILES:
            path = self._download(file, self._revision)
            if path is not None:
                # The client asks for a branch's commit and then for its file, and the branch may move in between.
                self._download(file, path.parent.name, again=True)
                return path.parent.name
        raise self._not_on_the_hub(_FIRST_FILES[0], self._revision)

    @functools.cached_property
    def _listed_files(self) -> set[str] | None:
        """All files of the commit, if a download of the whole model has left their list in the cache."""
        hub = self._hub()
        if not hasattr(hub, "get_cached_repo_tree"):  # Older versions keep no list.
            return None
        try:
            return {file.path for file in hub.get_cached_repo_tree(self.source, revision=self.commit)}
        except hub.errors.CachedRepoTreeNotFoundError:
            return None

    def _download(self, file: str, revision: str | None, *, again: bool = False) -> Path | None:
        """None if the hub has that revision, but no such file in it."""
        if self._failures:  # Waiting for the network once is enough.
            raise self._not_downloaded(file)
        hub = self._hub()
        try:
            return Path(hub.hf_hub_download(self.source, file, revision=revision, force_download=again))
        except (hub.errors.RepositoryNotFoundError, hub.errors.RevisionNotFoundError):
            raise self._not_on_the_hub(file, revision) from None
        except Exception as error:  # The HTTP client's errors have no common base with the hub's.
            if isinstance(error, OSError) and error.errno is not None and error.filename:  # Such as a full disk.
                raise
            cause = error.__cause__ or error
            responses = (getattr(one, "response", None) for one in (error, cause))
            statuses = {response.status_code for response in responses if response is not None}
        if 404 in statuses:
            return None
        if statuses & {401, 403}:
            raise self._not_on_the_hub(file, revision)
        self._failures.append(str(cause).strip().partition("\n")[0])
        raise self._not_downloaded(file)

    def _not_on_the_hub(self, file: str, revision: str | None) -> FileNotFoundError:
        asked = "name"
        remedy = "Check the name; for a private or gated model, log in with 'hf auth login'."
        if revision is not None:
            asked = f"name and the revision {show(revision)}"
        if revision != self._revision:
            remedy += " If the hub has dropped that commit, bring the cache up to date with 'hf download'."
        return FileNotFoundError(f"{self.name} is not a folder, and the hub gives no {file} for that {asked}. {remedy}")

    def _not_downloaded(self, file: str) -> ConnectionError:
        return ConnectionError(
            f"{self.name} is not a folder, and its {file} is not in the cache and could not be downloaded: "
            f"{show(self._failures[0], 160)}. Load it once with a network, or copy the model's folder to this machine "
            "and give its path."
        )

    def json(self, file: str, kind: type = dict) -> Any:
        """The contents of a JSON file, which are empty if it is absent."""
        path = self.find(file)
        if path is None:
            return kind()
        try:
            contents = json.loads(path.read_bytes())
            if isinstance(contents, kind):
                return contents
        except (ValueError, RecursionError):
            pass
        raise ValueError(f"The {file} of {self.name} is damaged: it is not a JSON {kind.__name__}. Fetch it again.")

    def config(self) -> dict[str, Any]:
        """The contents of config.json, after checking that no adapter would change the model."""
        # Transformers asks for this file only if PEFT is installed, so most caches know nothing of it.
        if not self.is_out_of_reach("adapter_config.json") and self.json("adapter_config.json"):
            raise ValueError(
                f"{self.name} has an adapter in its adapter_config.json, which fnets cannot apply. Merge it into the "
                "weights with PEFT's merge_and_unload, and save that model to a new folder."
            )
        config = self.json("config.json")
        if not config:
            raise FileNotFoundError(f"{self.name} has no config.json. Give a model as Transformers saves one.")
        return config

    def check_sizes(self, config: Mapping[str, Any], keys: Iterable[str]) -> None:
        for key in keys:
            if not (type(config.get(key)) is int and config[key] > 0):
                raise ValueError(f"The config.json of {self.name} needs a whole number above 0 as its '{key}'.")

    def check_vocabulary(self, ids: int, rows: int) -> None:
        if ids > rows:
            raise ValueError(
                f"The tokenizer of {self.name} has {ids:,} ids, but its embedding only {rows:,} rows. Put the model's "
                "own tokenizer beside it."
            )

    def is_out_of_reach(self, file: str) -> bool:
        """Whether neither the cache nor the hub can tell if the model has this file."""
        try:
            self.find(file)
        except ConnectionError:
            return True
        return False

    def weight_files(self) -> Iterable[Path]:
        """The safetensors file, or its shards."""
        single = self.find("model.safetensors")
        if single:
            return [single]
        shards = sorted(set(self.json("model.safetensors.index.json").get("weight_map", {}).values()))
        paths = {shard: self.find(shard) for shard in shards or ["model.safetensors"]}
        absent = [shard for shard, path in paths.items() if path is None]
        if absent:
            raise FileNotFoundError(
                f"{self.name} has no {absent[0]}. fnets reads weights only as safetensors, since a "
                "pytorch_model.bin can run code. To convert one, load it in Transformers and call save_pretrained."
            )
        return filter(None, paths.values())
