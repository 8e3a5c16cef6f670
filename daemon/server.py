"""Starting the daemon, running it, and stopping it."""

import gc
import os
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Final

import grpc
import structlog
from grpc_health.v1 import health as grpc_health
from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server

from .. import __version__
from ..admission.waiting import MAX_WAITING
from ..cgroups.drivers import default_driver, open_enforcer
from ..cgroups.enforcer import Enforcer
from ..cgroups.hangs import guarded
from ..host.hotplug import Hardware
from ..host.machine import Machine, read_machine
from ..host.processes import boot_id
from ..kube.errors import InputError
from ..proto.v1 import resource_manager_pb2 as api
from ..proto.v1.resource_manager_pb2_grpc import add_ResourceManagerServicer_to_server
from ..state.codec import Site
from ..state.originals import Originals
from ..state.store import Store
from ..systemd.notify import Notifier
from .config import load_config
from .engine import Engine
from .health import SERVICE, Health
from .isolation.noise import Noise
from .isolation.startup import isolating, stay_on_reserved
from .journal import Journal
from .kubelet_checks import disagreements
from .locks import StartupError, listen, sole_folder, sole_socket
from .malformed import MalformedRequests
from .metrics import LedgerGauges, Metrics
from .object_views import ObjectGauges
from .options import SIGNALS, Options
from .pod_resources import PodResources
from .recovery import recover, resume
from .service import ResourceManager
from .settings import derive_settings
from .shim_contact import shim_settings
from .streams import Reflection
from .upkeep import Upkeep
from .web import parse_address, serving_http
from .writer import Writer

MAX_THREADS: Final = 96 + MAX_WAITING
"""Each waiting pod occupies one. A thread is started only when all the others are busy."""
MAX_CALLS: Final = 1024
"""Calls beyond the threads wait their turn; beyond this they get RESOURCE_EXHAUSTED."""
MAX_MESSAGE_BYTES: Final = 16 << 20
GRACE_SECONDS: Final = 5

_OBJECTS_BETWEEN_COLLECTIONS = 10_000  # At Python's 700, most admissions would pay for one.
_log = structlog.get_logger()


def serve(options: Options) -> None:
    """Run until SIGTERM or SIGINT. The caller has blocked SIGNALS before any thread started."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    config, hardware = load_config(options.config), Hardware(options.topology)
    address = parse_address(options.metrics_address) if options.metrics_address else None
    driver = options.cgroup_driver or config.cgroup_driver or default_driver()
    if driver != "none" and options.topology is not None:
        _check_cpus_exist(hardware.machine)
    for warning in config.warnings:
        _log.warning("configuration", warning=warning)

    with ExitStack() as stack:
        stack.enter_context(sole_socket(options.socket))
        folder = stack.enter_context(sole_folder(options.state_dir))
        store = Store(folder, boot_id())
        saved = recover(store, options.import_state)
        settings = derive_settings(config, hardware.machine, saved)
        for warning in settings.warnings:
            _log.warning("configuration", warning=warning)

        metrics = Metrics()
        journal = Journal(metrics)
        root = options.cgroup_root or config.cgroup_root or "/"
        asked = Site(driver, "/" + "/".join(filter(None, root.split("/"))))
        open_at = partial(_open_cgroups, metrics=metrics, standalone=settings.standalone)
        resumed = resume(store, saved, settings, asked, open_at)
        enforcer, driver, noise = resumed.enforcer, resumed.site.driver, Noise()
        if driver != "none":
            enforcer = isolating(enforcer, resumed.site, Originals(folder, boot_id()), noise)
        stack.enter_context(closing(enforcer))
        for problem in resumed.problems:
            _log.error("problem", subject="cgroups", cause=problem)
        engine = Engine(resumed.ledger, store, enforcer, journal)
        writer = Writer(engine)
        writer.after_work.append(folder.reclaim)
        upkeep = Upkeep(options, config, hardware, engine, writer)
        metrics.reload_succeeded.set_function(lambda: upkeep.last_reload_succeeded)
        health = Health(engine, writer)
        health.sources.append(lambda: resumed.problems)
        metrics.registry.register(
            LedgerGauges(lambda: engine.ledger, health.problems, enforcer.version)
        )
        metrics.registry.register(ObjectGauges(engine))
        http = address and stack.enter_context(serving_http(address, metrics.registry, health))

        def describe() -> api.GetStatusResponse:
            shim = None if settings.standalone else shim_settings(upkeep.config)
            return api.GetStatusResponse(
                cgroup_driver=driver, problems=health.problems(), shim=shim, noise=noise.lines()
            )

        service = ResourceManager(
            engine, writer, enforcer, journal, metrics, describe=describe, reload=upkeep.reload
        )
        if not settings.standalone:
            shim = service.shim
            metrics.registry.register(shim)
            health.sources += [
                shim.problems,
                lambda: disagreements(
                    upkeep.config, engine.ledger.settings.reserved, driver, root, shim.pod_cgroup
                ),
            ]
            pod_resources = PodResources(
                lambda: engine.ledger, lambda: upkeep.config.kubelet_pod_resources_socket
            )
            stack.enter_context(pod_resources.serving(options))
        if driver != "none":
            stay_on_reserved(engine, writer, lambda: upkeep.config.reconcile_period)
        writer.start()
        stack.callback(writer.stop, GRACE_SECONDS)
        writer.call(upkeep.start).result()
        _check_privilege(engine)
        stack.enter_context(_serving_grpc(options.socket, service, health))
        _log.info(
            "serving",
            version=__version__,
            socket=str(options.socket),
            metrics=http,
            mode=config.mode.value,
            driver=driver,
            policy=settings.policy.name,
            reserved=str(settings.reserved),
            pods=len(engine.ledger.live),
        )
        _run_until_stopped(writer, upkeep, health)
    _log.info("stopped")


def _open_cgroups(site: Site, metrics: Metrics, standalone: bool) -> Enforcer:
    opener = partial(
        open_enforcer,
        site.driver,
        site.root,
        standalone=standalone,
        observe=metrics.observe_cgroup,
        warn=_log.warning,
    )
    return opener() if site.driver == "none" else guarded(lambda files: opener(files=files))


def _check_privilege(engine: Engine) -> None:
    """As root, a cgroup problem may pass. Root is not demanded, as a sub-tree can be delegated."""
    if os.geteuid() != 0 and (problem := engine.problems.get("cgroups")):
        raise StartupError(f"{problem}. Run as root, or with --cgroup-driver none")


def _check_cpus_exist(machine: Machine) -> None:
    online = read_machine(None).topology.online
    if missing := machine.topology.online - online:
        raise InputError(
            f"--topology has CPUs {missing}, but this machine has only {online}. "
            "Use --cgroup-driver none to try out another machine"
        )


@contextmanager
def _serving_grpc(socket: Path, service: ResourceManager, health: Health) -> Iterator[None]:
    server = grpc.server(
        ThreadPoolExecutor(MAX_THREADS, "grpc"),
        interceptors=[MalformedRequests(SERVICE)],
        options=[
            ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
            # Past these gRPC cancels calls that it has not handed over yet, without saying why.
            ("grpc.server.max_pending_requests", 16 * MAX_CALLS),
            ("grpc.server.max_pending_requests_hard_limit", 16 * MAX_CALLS),
        ],
        maximum_concurrent_rpcs=MAX_CALLS,
    )
    add_ResourceManagerServicer_to_server(service, server)
    add_HealthServicer_to_server(health, server)
    Reflection(SERVICE, grpc_health.SERVICE_NAME).add_to(server)
    health.refresh()
    listen(server, socket)
    server.start()
    try:
        yield
    finally:
        health.enter_graceful_shutdown()
        service.close_streams()
        server.stop(GRACE_SECONDS).wait()
        socket.unlink(missing_ok=True)


def _run_until_stopped(writer: Writer, upkeep: Upkeep, health: Health) -> None:
    notifier = Notifier()
    if (timeout := notifier.watchdog_timeout) is not None:
        # The writer feeds the watchdog itself, so a writer that hangs gets the daemon restarted.
        writer.every(lambda: timeout / 4, lambda: notifier.send("WATCHDOG=1"))
    notifier.send("READY=1")
    upkeep.listen_for_hotplug()
    threading.Thread(target=health.keep_watchers_told, name="health", daemon=True).start()
    # Not sigtimedwait, which makes a signal up if its time runs out while the process is frozen.
    while signal.sigwait(SIGNALS) == signal.SIGHUP:
        notifier.send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
        writer.call(upkeep.reload).add_done_callback(lambda _: notifier.send("READY=1"))
    notifier.send("STOPPING=1")
