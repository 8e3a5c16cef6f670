"""The state file and its last good copy."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from fnv_hash_fast import fnv1a_32

from ..admission.ledger import Ledger
from ..kube.errors import InputError
from .codec import Encoder, Saved, decode, decode_own_key
from .errors import DamagedState, NewerState, SaveError
from .folder import Folder, replace_durably

FILE: Final = "cpu_manager_state"
PREVIOUS: Final = f"{FILE}.previous"


@dataclass(frozen=True)
class Loaded:
    saved: Saved | None
    """None if there is nothing to start from."""
    damage: tuple[str, ...] = ()
    """What was wrong. If there is any, `saved` may lack the last change."""


class Store:
    def __init__(self, folder: Folder, boot_id: str) -> None:
        self._folder = folder
        self._encoder = Encoder(boot_id)
        self._last_saved: bytes | None = None
        self._file_is_good = False

    def load(self) -> Loaded:
        """Return the best that the folder holds. Only a newer release's file is an error."""
        damage: list[str] = []
        for name in (FILE, PREVIOUS):
            if (saved := self._load(name, damage)) is not None:
                if name == PREVIOUS and not damage:
                    damage.append(f"{self._folder.path / FILE}: the file is missing")
                return Loaded(saved, tuple(damage))
        return Loaded(None, tuple(damage))

    def save(self, ledger: Ledger) -> None:
        """Make the ledger durable. After a SaveError the file holds this ledger or the last one."""
        data = self._encoder.encode(ledger)
        keep_as = PREVIOUS if self._file_is_good else None
        self._last_saved = None
        try:
            replace_durably(self._folder, FILE, data, keep_as=keep_as)
        except OSError as error:
            raise SaveError(f"cannot save {self._folder.path / FILE}: {error.strerror}") from error
        self._last_saved, self._file_is_good = data, True

    def intact(self) -> bool:
        """Tell whether the last save succeeded, and nothing has touched the file since."""
        if self._last_saved is None:
            return False
        try:
            self._file_is_good = self._folder.read(FILE) == self._last_saved
        except OSError:
            self._file_is_good = False
        return self._file_is_good

    def _load(self, name: str, damage: list[str]) -> Saved | None:
        path = self._folder.path / name
        try:
            data = self._folder.read(name)
            saved = decode(data)
        except FileNotFoundError:
            return None
        except NewerState as error:
            raise NewerState(f"{path}: {error}") from None
        except OSError as error:
            damage.append(f"{path}: {error.strerror}{self._keep_aside(name, b'')}")
            return None
        except DamagedState as error:
            damage.append(f"{path}: {error}{self._keep_aside(name, data)}")
            with suppress(DamagedState):
                return decode_own_key(data)
            return None
        self._file_is_good = name == FILE
        return saved

    def _keep_aside(self, name: str, data: bytes) -> str:
        # Named by content, so that a loop of restarts makes one copy and overwrites no other.
        aside = f"{FILE}.damaged-{fnv1a_32(data):08x}"
        try:
            self._folder.rename(name, aside)
        except OSError as error:
            return f" (it cannot be kept aside: {error.strerror})"
        return f" (kept as {aside})"


@contextmanager
def reading(path: Path) -> Iterator[bytes]:
    """Yield the bytes of a state file that a user named, and put its name on any error."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    try:
        yield data
    except (DamagedState, NewerState) as error:
        raise type(error)(f"{path}: {error}") from None
