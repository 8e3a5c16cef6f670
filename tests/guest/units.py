"""Inside the guest: asking systemd about its units, with its own tools."""

from support.commands import run


def systemctl(*arguments):
    return run("systemctl", "--no-pager", *arguments, timeout=300)


def unit_property(unit, name):
    return systemctl("show", "--value", f"--property={name}", unit)


def loaded_units(*patterns):
    """Return the names of the units in systemd's memory, running or not, that match."""
    listing = systemctl("list-units", "--all", "--plain", "--no-legend", "--full", *patterns)
    return {line.split()[0] for line in listing.splitlines()}


def journal(unit, *options):
    run("journalctl", "--sync")
    return run("journalctl", "--output=cat", f"--unit={unit}", *options)
