"""Whole messages over a socket."""

import socket

import pytest

from treadle.runtime.workers.connection import Connection, encode


class Interrupted(socket.socket):
    """A socket whose calls stop after `limit` bytes, as they do when a signal arrives."""

    def sendmsg(self, buffers):
        return self.send(b"".join(buffers)[: self.limit])

    def recv(self, length, flags):
        return super().recv(min(length, self.limit), flags)


@pytest.mark.parametrize("limit", [3, 8, 11, 1000])
def test_messages_arrive_whole_through_interrupted_calls(limit):
    ends = [Interrupted(fileno=end.detach()) for end in socket.socketpair()]
    for end in ends:
        end.limit = limit
    sender, receiver = map(Connection, ends)
    assert not receiver.poll()
    messages = ["flax" * 20, {"step": 1}]
    for message in messages:
        sender.send(encode(message))
    sender.close()
    assert receiver.poll()
    assert [receiver.receive(), receiver.receive()] == messages
    with pytest.raises(EOFError):
        receiver.receive()
    receiver.close()
