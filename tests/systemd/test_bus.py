"""The D-Bus client against a real dbus-daemon of its own, with a thread standing in for systemd."""

import shutil
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest
from jeepney import HeaderFields, MessageType, new_error, new_method_return
from jeepney.bus_messages import message_bus
from jeepney.io.blocking import open_dbus_connection

from corelet.systemd.bus import DISCONNECTED, NO_SERVER, TIMEOUT, Bus, BusError, Call
from corelet.systemd.manager import NO_SUCH_UNIT, Manager
from support.paths import unavailable
from support.processes import running
from support.waiting import wait_until

CONFIG = """<busconfig><listen>unix:path={}</listen><auth>EXTERNAL</auth><policy context="default">
<allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy></busconfig>"""


def call(member, *words):
    return Call("/a", "a.b", member, "s" * len(words), words)


def serve(connection, held):
    """Echo calls. Hold the answer to `Slow` until the next call, and know of no unit."""
    with suppress(OSError):
        while message := connection.receive():
            if message.header.message_type is not MessageType.method_call:
                continue
            fields = message.header.fields
            reply = new_method_return(message, fields.get(HeaderFields.signature), message.body)
            if fields[HeaderFields.member] == "GetUnit":
                reply = new_error(message, NO_SUCH_UNIT, "s", ("Unit not loaded.",))
            held.append(reply)
            while held and fields[HeaderFields.member] != "Slow":
                connection.send(held.pop(0))


@pytest.fixture
def bus(tmp_path):
    with closing(Bus(str(tmp_path / "bus"), str(tmp_path / "private"))) as client:
        yield client


@pytest.fixture
def peer(tmp_path):
    if not shutil.which("dbus-daemon"):
        unavailable("dbus-daemon is not installed")
    (tmp_path / "bus.conf").write_text(CONFIG.format(tmp_path / "bus"))
    command = ["dbus-daemon", "--nofork", "--config-file", tmp_path / "bus.conf"]

    @contextmanager
    def started():
        with ExitStack() as after, running(command, tmp_path / "log"):
            address = f"unix:path={tmp_path / 'bus'}"
            connection = wait_until(lambda: open_dbus_connection(address), "dbus", despite=OSError)
            after.enter_context(connection)
            connection.send_and_get_reply(message_bus.RequestName("org.freedesktop.systemd1"))
            thread = threading.Thread(target=serve, args=(connection, []))
            thread.start()
            after.callback(thread.join)
            yield

    return started


def test_a_reply_and_an_error_come_back(bus, peer):
    with peer():
        assert bus.call(call("Echo", "é"), 10) == ("é",)
        with pytest.raises(BusError, match="Unit not loaded") as raised:
            bus.call(call("GetUnit", "a.scope"), 10)
    assert raised.value.name == NO_SUCH_UNIT


def test_a_late_reply_is_not_taken_for_the_next_ones(bus, peer):
    with peer():
        bus.call(call("Echo"), 10)
        with pytest.raises(BusError, match="no answer to Slow") as raised:
            bus.call(call("Slow", "late"), 0.05)
        assert raised.value.name == TIMEOUT
        assert bus.call(call("Echo", "fresh"), 10) == ("fresh",)


def test_a_lost_connection_and_a_missing_bus_are_told_apart(bus, peer):
    with peer():
        bus.call(call("Echo"), 10)
    for name in (DISCONNECTED, NO_SERVER):
        with pytest.raises(BusError) as raised:
            bus.call(call("Echo"), 10)
        assert raised.value.name == name


def test_the_manager_reconnects_after_the_bus_restarts(bus, peer):
    with peer():
        manager = Manager(bus, time)
    with peer():
        assert not manager.is_loaded("a.scope")


def test_a_machine_without_systemd_is_refused_at_once(bus):
    with pytest.raises(BusError, match=r"systemd cannot be reached \(.*bus: No such file"):
        Manager(bus, time)
