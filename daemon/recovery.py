"""What the daemon starts from."""

from pathlib import Path

import structlog

from ..kube.errors import InputError
from ..state.codec import Saved, decode
from ..state.errors import DamagedState
from ..state.store import Store, reading

_log = structlog.get_logger()


def recover(store: Store, import_state: Path | None) -> Saved:
    loaded = store.load()
    for damage in loaded.damage:
        _log.error("damaged state", cause=damage)
    if import_state is None:
        return loaded.saved or Saved()
    if loaded.saved is not None:
        # The flag may stay in a unit file for good, and must not bring old pods back.
        _log.info("not importing: corelet has state of its own", file=str(import_state))
        return loaded.saved
    try:
        with reading(import_state) as data:
            saved = decode(data)
    except DamagedState as error:
        _log.error("not importing", cause=str(error))
        return Saved()
    except InputError as error:
        raise InputError(f"--import-state: {error}") from None
    _log.info("imported", file=str(import_state), pods=len(saved.entries))
    return saved
