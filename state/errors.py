"""What can be wrong with a state file."""

from ..kube.errors import InputError


class DamagedState(InputError):
    """The bytes are not a sound state file."""


class NewerState(InputError):
    """A later release wrote the file. It is never overwritten."""


class SaveError(Exception):
    """The ledger could not be made durable."""
