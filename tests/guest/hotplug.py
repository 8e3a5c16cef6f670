"""Inside the guest: taking CPUs away, and giving them back whatever happens."""

from contextlib import contextmanager
from pathlib import Path

CPUS = Path("/sys/devices/system/cpu")


@contextmanager
def _switched(path, away, back):
    path.write_text(away)
    try:
        yield
    finally:
        path.write_text(back)


def offline(cpu):
    return _switched(CPUS / f"cpu{cpu}/online", "0", "1")


def smt_off():
    return _switched(CPUS / "smt/control", "off", "on")
