"""The CLI in this process, which is quicker than `support.daemon.corelet`."""

from click.testing import CliRunner

from corelet.cli.main import main


def invoke(*arguments, **options):
    """Return click's Result. An exception that would have been a traceback is raised."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
