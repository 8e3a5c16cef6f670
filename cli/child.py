"""A child process that is held back until it has been put in its cgroup."""

import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Final, NoReturn

from ..cpumanager.cpuset import MAX_ID

_FORWARDED: Final = frozenset(
    signal.Signals[f"SIG{name}"] for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM")
)
_SI_KERNEL: Final = 0x80


class Child:
    """Make it before any thread starts: it forks, and it blocks the signals that it passes on."""

    def __init__(self, command: Sequence[str]) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If ignored, no status could be collected.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED, signal.SIGCHLD})
        go_reader, self._go = os.pipe()
        self._failure, failure_writer = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            os.close(self._go)
            _become(command, go_reader, failure_writer, mask)
        os.close(go_reader)
        os.close(failure_writer)

    def unbind(self) -> None:
        """Drop any inherited affinity, which the kernel would keep within the new cpuset."""
        with suppress(OSError):
            os.sched_setaffinity(self.pid, range(MAX_ID + 1))

    def start(self, environment: Mapping[str, str]) -> None:
        """Let it run the command with these variables added, or raise OSError."""
        with os.fdopen(self._go, "w") as go:
            go.write("".join(f"{name}={value}\0" for name, value in environment.items()) + "go")
        with os.fdopen(self._failure) as failure:
            if errno := failure.read():
                raise OSError(int(errno), os.strerror(int(errno)))

    def wait(self) -> int:
        """Pass on signals until it exits. Return its status as a shell would."""
        while True:
            received = signal.sigwaitinfo({*_FORWARDED, signal.SIGCHLD})
            if received.si_signo != signal.SIGCHLD:
                # A terminal has sent its Ctrl-C to the child as well.
                if received.si_code != _SI_KERNEL or received.si_signo == signal.SIGHUP:
                    os.kill(self.pid, received.si_signo)
                continue
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                code = os.waitstatus_to_exitcode(status)
                return code if code >= 0 else 128 - code


def _become(command: Sequence[str], go: int, failure: int, mask: set[int]) -> NoReturn:
    try:
        with os.fdopen(go) as pipe:
            *variables, word = pipe.read().split("\0")
        if word == "go":  # Otherwise the parent has given up, or died.
            os.environ.update(variable.partition("=")[::2] for variable in variables)
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.execvp(command[0], list(command))
    except OSError as error:
        os.write(failure, str(error.errno).encode())
    finally:
        os._exit(125)
