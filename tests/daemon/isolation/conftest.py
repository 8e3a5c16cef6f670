import pytest

from corelet.daemon.isolation.tuner import Tuner
from corelet.state.folder import Folder
from corelet.state.originals import Originals


@pytest.fixture
def new_tuner(tmp_path):
    """Each call stands for a start of the daemon."""
    (tmp_path / "state").mkdir()
    originals = Originals(Folder(tmp_path / "state"), "boot")
    return lambda: Tuner(originals, originals.load())
