"""`corelet scheduler`."""

import ipaddress
import os
import ssl
from pathlib import Path

import click

from ...apiserver.kubeconfig import read_kubeconfig
from ...daemon.api.web import parse_address
from ...kube.errors import InputError
from ...kube.names import check_label
from ...scheduler.main import ExtenderOptions, ListenError, run_extender
from ...scheduler.manifests import manifests, scheduler_configuration
from ..logs import configure_logging
from ..options import PATH
from ..render.output import DAEMON_FAILED, Failure, show_json
from .shims import run_until_stopped

_TLS_FLAGS = "--tls-cert-file, --tls-private-key-file and --client-ca-file"


@click.command()
@click.option(
    "--kubeconfig",
    type=PATH,
    help="How to reach the API server.  [default: the service account, if in a pod]",
)
@click.option(
    "--listen",
    metavar="HOST:PORT",
    default="127.0.0.1:10271",
    show_default=True,
    help="Where the scheduler calls. Any address but loopback needs TLS.",
)
@click.option(
    "--metrics-address",
    metavar="HOST:PORT",
    help="Serve /metrics, /healthz and /readyz here too, without TLS.",
)
@click.option("--tls-cert-file", type=PATH, help="The extender's certificate.")
@click.option("--tls-private-key-file", type=PATH, help="Its key.")
@click.option("--client-ca-file", type=PATH, help="Whoever this has certified may bind pods.")
@click.option(
    "--print",
    "printed",
    type=click.Choice(["config", "manifests"]),
    help="Print the KubeSchedulerConfiguration, or what the cluster needs, and exit.",
)
@click.option(
    "-n",
    "--namespace",
    default="corelet",
    show_default=True,
    help="That of the service accounts, for --print manifests. It must exist.",
)
def scheduler(
    kubeconfig: Path | None,
    listen: str,
    metrics_address: str | None,
    tls_cert_file: Path | None,
    tls_private_key_file: Path | None,
    client_ca_file: Path | None,
    printed: str | None,
    namespace: str,
) -> None:
    """Extend kube-scheduler, so that no pod is sent to a node that will refuse it.

    \b
    Examples:
      corelet scheduler --print manifests -n kube-system | kubectl apply -f -
      corelet scheduler --print config > scheduler.json
      corelet scheduler --kubeconfig extender.conf
    """
    address = parse_address(listen, "--listen")
    files = [each for each in (tls_cert_file, tls_private_key_file, client_ca_file) if each]
    if 0 < len(files) < 3:
        raise click.UsageError(f"{_TLS_FLAGS} go together")
    is_secure = bool(files) or not _is_loopback(address[0])
    if printed == "manifests":
        show_json(manifests(check_label(namespace)))
    elif printed == "config":
        url = f"{'https' if is_secure else 'http'}://{listen}"
        show_json(scheduler_configuration(url, kubeconfig))
    elif is_secure and not files:
        raise click.UsageError(
            f"whoever can call {listen} can bind pods: listen on loopback, or give {_TLS_FLAGS}"
        )
    else:
        metrics = parse_address(metrics_address, "--metrics-address") if metrics_address else None
        tls = _tls(*files) if files else None
        _serve(
            ExtenderOptions(kubeconfig=kubeconfig, listen=address, tls=tls, metrics_address=metrics)
        )


def _serve(options: ExtenderOptions) -> None:
    if options.kubeconfig:
        read_kubeconfig(options.kubeconfig)
    elif "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise click.UsageError("outside a pod, --kubeconfig is required")
    configure_logging()
    try:
        run_until_stopped(run_extender(options))
    except ListenError as error:
        raise Failure(str(error), DAEMON_FAILED) from None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _tls(certificate: Path, key: Path, clients: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED
    try:
        context.load_verify_locations(clients)
    except OSError as error:
        raise InputError(f"{clients}: cannot read a certificate: {error.strerror}") from None
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        cause = f"cannot read a certificate and its key: {error.strerror}"
        raise InputError(f"{certificate} and {key}: {cause}") from None
    return context
