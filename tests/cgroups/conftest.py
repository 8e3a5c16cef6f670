from support.rigs import FAKES, rig_fixture

fake = rig_fixture(FAKES)
