"""Running a real server for the length of a test."""

import socket
import subprocess
from contextlib import ExitStack, contextmanager


def free_ports(count):
    """Return distinct loopback ports on which nothing listens just now."""
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


@contextmanager
def running(command, log):
    """Run `command` with its output in the file `log`; yield a check that it is still alive."""
    with log.open("w") as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

    def check_alive():
        if process.poll() is not None:
            raise RuntimeError(f"{command[0]} exited:\n{log.read_text()[-2000:]}")

    try:
        yield check_alive
    finally:
        process.kill()
        process.wait()
