"""The `corelet` command."""
