"""The error that bad input raises, in every layer."""


class InputError(ValueError):
    """Something that a user supplied is wrong. The message names the place and the cause."""
