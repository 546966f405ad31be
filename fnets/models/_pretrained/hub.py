"""Finding the files of a pretrained model, in a folder or on the Hugging Face Hub."""

import copy
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any, Self

from fnets._core import PathLike, import_extra, show

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class Repository:
    """A model's files. A folder that exists comes before a hub name, and a hub's files are fetched when asked for."""

    def __init__(self, source: PathLike, revision: str | None = None) -> None:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"A pretrained model is given by its hub name or its folder, but got {show(source)}.")
        path = Path(source).expanduser()
        self.name, self._revision = f"'{os.fspath(source)}'", revision
        self._folder = path.resolve() if source and path.is_dir() else None
        self.source = str(self._folder or source)
        self._subfolder = PurePosixPath()
        self.unreachable: dict[str, str] = {}  # Why a file could not be downloaded. Shared with what `inside` returns.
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

    def inside(self, subfolder: str) -> Self:
        """The same model, with file names relative to a subfolder."""
        inner = copy.copy(self)
        inner._subfolder = self._subfolder / subfolder
        return inner

    def unsupported(self, what: str) -> ValueError:
        """The error for a model that cannot run at all."""
        return ValueError(
            f"{self.name} has {what}, which fnets does not support. Choose a BERT, DistilBERT, RoBERTa, XLM-R, MPNet "
            "or ModernBERT encoder, such as 'sentence-transformers/all-MiniLM-L6-v2'."
        )

    def cannot_apply(self, setting: str, file: str) -> ValueError:
        """The error for a setting that would change the model's results."""
        return ValueError(
            f"{self.name} has {setting} in its {file}, which fnets cannot apply. Choose another model, or train a new "
            "head on this one's encoder with Encoder.from_pretrained."
        )

    def find(self, file: str) -> Path | None:
        """Where a file lies on this machine, or None if the model has none of that name."""
        file = str(self._subfolder / file)
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise ValueError(f"{self.name} refers to {show(file)}, which lies outside it. Correct that file name.")
        if self._folder is not None:
            return self._folder / file if (self._folder / file).is_file() else None
        hub = import_extra("huggingface_hub", "hub", f"There is no folder {self.name}, and downloading a model")
        known = hub.try_to_load_from_cache(self.source, file, revision=self._revision)
        if known is not None:  # The cache also remembers which files a model lacks.
            return Path(known) if isinstance(known, str) else None
        if self.unreachable:  # Waiting for the network once is enough.
            raise self._not_downloaded(file, next(iter(self.unreachable.values())))
        try:
            return Path(hub.hf_hub_download(self.source, file, revision=self._revision))
        except Exception as error:  # The HTTP client's errors have no common base with the hub's.
            if isinstance(error, OSError) and error.errno is not None and error.filename:  # Such as a full disk.
                raise
            cause = error.__cause__ or error
            responses = (getattr(one, "response", None) for one in (error, cause))
            statuses = {response.status_code for response in responses if response is not None}
        if 404 in statuses and file != "config.json":
            return None
        if statuses & {401, 403, 404}:
            asked = "name" if self._revision is None else f"name and the revision {show(self._revision)}"
            raise FileNotFoundError(
                f"{self.name} is not a folder, and the hub gives no {file} for that {asked}. Check the name; for a "
                "private or gated model, log in with 'hf auth login'."
            )
        raise self._not_downloaded(file, str(cause).strip().partition("\n")[0])

    def _not_downloaded(self, file: str, reason: str) -> ConnectionError:
        self.unreachable[file] = reason
        return ConnectionError(
            f"{self.name} is not a folder, and its {file} is not in the cache and could not be downloaded: "
            f"{show(reason, 160)}. Check the network, or copy the model's folder to this machine and give its path."
        )

    def json(self, file: str, kind: type = dict) -> Any:
        """The contents of a JSON file, which are empty if it is absent."""
        if (path := self.find(file)) is None:
            return kind()
        try:
            if isinstance(contents := json.loads(path.read_bytes()), kind):
                return contents
        except (ValueError, RecursionError):
            pass
        raise ValueError(f"The {file} of {self.name} is damaged: it is not a JSON {kind.__name__}. Fetch it again.")

    def optional_json(self, file: str, kind: type = dict) -> Any:
        """Like `json`, but also empty if the file is not cached and the hub is out of reach."""
        try:
            return self.json(file, kind)
        except ConnectionError:
            return kind()

    def weight_files(self) -> Iterable[Path]:
        """The safetensors file, or its shards."""
        if single := self.find("model.safetensors"):
            return [single]
        shards = sorted(set(self.json("model.safetensors.index.json").get("weight_map", {}).values()))
        paths = {shard: self.find(shard) for shard in shards or ["model.safetensors"]}
        if absent := [shard for shard, path in paths.items() if path is None]:
            raise FileNotFoundError(
                f"{self.name} has no {absent[0]}. fnets reads weights only as safetensors, since a "
                "pytorch_model.bin can run code. To convert one, load it in Transformers and call save_pretrained."
            )
        return filter(None, paths.values())
