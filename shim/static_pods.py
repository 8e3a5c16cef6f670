"""Specs of static pods, from the kubelet's own files.

Unless its file gives one, such a pod's UID is a hash of Go structures that cannot be computed here,
so it is matched by name.
"""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import structlog

from ..kube.errors import InputError
from ..kube.parse.documents import read_file
from ..kube.parse.manifest import read_manifest
from ..kube.pod import Pod
from ..kube.resources import effective_requests
from ..kube.shares import shares
from ..proto.v1 import resource_manager_pb2 as api

log = structlog.get_logger()


def find_static_pod(path: Path, sandbox: api.Sandbox, node_name: str) -> Pod | None:
    candidates = [
        pod
        for pod in _read(path)
        if pod.namespace == sandbox.namespace
        and (pod.uid == sandbox.pod_uid or sandbox.name.startswith(f"{pod.name}-"))
        and _adds_up(pod, sandbox)
    ]
    if not candidates:
        return None
    # The kubelet appends the node's name, which differs from ours if only it was told another.
    best = max(candidates, key=lambda p: (f"{p.name}-{node_name}" == sandbox.name, len(p.name)))
    return msgspec.structs.replace(best, name=sandbox.name, uid=sandbox.pod_uid, finished=False)


def _adds_up(pod: Pod, sandbox: api.Sandbox) -> bool:
    """Tell the pod's own file from a backup beside it, or from an edit that has yet to start."""
    cpu = effective_requests(msgspec.structs.replace(pod, overhead={})).get("cpu")
    return sandbox.resources.cpu_shares in (0, shares(cpu.milli if cpu else 0))


def _read(path: Path) -> Iterator[Pod]:
    try:
        files = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
        files = [file for file in files if file.is_file()]
    except OSError as error:
        log.warning("cannot list static pods", path=str(path), cause=error.strerror)
        return
    for file in files:
        try:
            objects = read_manifest(read_file(file), str(file)).objects
        except InputError:
            # A parser's message can quote the file, which may hold secrets. The kubelet logs it.
            log.warning("cannot read a static pod", path=str(file))
            continue
        yield from (pod for pod in objects if isinstance(pod, Pod))
