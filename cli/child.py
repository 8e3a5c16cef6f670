"""A child process that is held back until it has been put in its cgroup."""

import errno
import os
import shutil
import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final, NoReturn

from ..cpumanager.cpuset import MAX_ID
from .output import SIGNALLED

_OWN_SIGNALS: Final = (
    *("KILL", "STOP", "TSTP", "TTIN", "TTOU", "CONT"),  # Job control is for the whole group.
    *("CHLD", "PIPE", "XFSZ", "SEGV", "BUS", "FPE", "ILL", "TRAP", "SYS"),  # About this process.
)
_FORWARDED: Final = signal.valid_signals() - {signal.Signals[f"SIG{n}"] for n in _OWN_SIGNALS}
_CPUS_VARIABLE: Final = b"CORELET_CPUS"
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

    def start(self, cpus: str) -> None:
        """Let it run the command, telling it of any exclusive CPUs, or raise OSError."""
        with os.fdopen(self._go, "w") as go:
            go.write(f"{cpus}\n")
        with os.fdopen(self._failure) as failure:
            if number := failure.read():
                raise OSError(int(number), os.strerror(int(number)))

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
                return code if code >= 0 else SIGNALLED - code


def _become(command: Sequence[str], go: int, failure: int, mask: set[int]) -> NoReturn:
    try:
        with os.fdopen(go, "rb") as pipe:
            cpus, newline, _ = pipe.read().partition(b"\n")
        if newline:  # Otherwise the parent has given up, or died.
            environment = _environment(cpus)
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            _execute(command, environment)
    except OSError as error:
        os.write(failure, str(error.errno).encode())
    finally:
        os._exit(125)


def _environment(cpus: bytes) -> dict[bytes, bytes]:
    # Not os.environ, in which Python may have changed the locale.
    given = (each.partition(b"=") for each in Path("/proc/self/environ").read_bytes().split(b"\0"))
    kept = {name: value for name, _, value in given if name not in (b"", _CPUS_VARIABLE)}
    return {**kept, _CPUS_VARIABLE: cpus} if cpus else kept


def _execute(command: Sequence[str], environment: dict[bytes, bytes]) -> NoReturn:
    """As execvp(3) does, give a script without `#!` to the shell."""
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC or (script := shutil.which(command[0])) is None:
            raise
    os.execve("/bin/sh", ["sh", "--", script, *command[1:]], environment)
