"""Configuration files and drop-in folders, merged into one document as the kubelet merges them."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..kube.documents import read_documents, read_file
from ..kube.errors import InputError
from ..kube.fields import Field, PlacedDict

_KIND = "KubeletConfiguration"
_DROP_IN_SUFFIX = ".conf"


def read_layers(paths: Sequence[Path], warnings: list[str]) -> list[Field]:
    """Return each configuration document, the weakest first."""
    files = [file for path in paths for file in _files(path, warnings)]
    return [layer for file in files for layer in _layers(file, warnings)]


def merge(patches: Iterable[Field]) -> PlacedDict:
    """Apply JSON merge patches: mappings merge by key, null removes, and the rest replaces."""
    merged = PlacedDict()
    for patch in patches:
        _apply(patch, merged)
    return merged


def _apply(patch: Field, target: PlacedDict) -> None:
    for key, field in patch.entries():
        target.places[key] = field.place
        if not field.given:
            if isinstance(removed := target.pop(key, None), dict) and removed:
                field.warn("this is empty, so it removes all that was set under it before")
        elif isinstance(field.value, dict):
            if not isinstance(target.get(key), PlacedDict):
                target[key] = PlacedDict()
            _apply(field, target[key])
        else:
            target[key] = field.value


def _files(path: Path, warnings: list[str]) -> list[Path]:
    try:
        return list(_drop_ins(path, warnings)) if path.is_dir() else [path]
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}") from None


def _drop_ins(folder: Path, warnings: list[str]) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.is_dir():
            if not path.is_symlink():
                yield from _drop_ins(path, warnings)
        elif path.name.endswith(_DROP_IN_SUFFIX):
            yield path
        elif path.suffix in (".yaml", ".yml", ".json"):
            warnings.append(f"{path}: skipped: a drop-in's name must end in {_DROP_IN_SUFFIX}")


def _layers(file: Path, warnings: list[str]) -> list[Field]:
    documents = []
    for document in read_documents(read_file(file), str(file), warnings):
        # The kubelet's /configz puts everything under one key.
        if document["kubeletconfig"].given:
            documents.append(document["kubeletconfig"])
            del document.value["kubeletconfig"]
        if document.mapping():
            documents.append(document)
    # kubeadm's own file holds the kubelet's document among others.
    layers = [each for each in documents if each["kind"].text() in ("", _KIND)]
    for document in documents:
        kind = document["kind"].text()
        if kind not in ("", _KIND) and (not layers or kind.lower().startswith("kubelet")):
            raise document["kind"].error(f"expected {_KIND}, not {kind[:80]!r}")
    return layers
