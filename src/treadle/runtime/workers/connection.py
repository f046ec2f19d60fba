"""A socket that carries whole pickles."""

import pickle
import socket
import struct
from multiprocessing.connection import wait
from typing import Any

HEADER = struct.Struct("!Q")  # the length of the pickle that follows


def encode(message: object) -> bytes:
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


class Connection:
    """One end of a stream socket. One thread may send while another receives.

    multiprocessing's class of this name reads a message in small pieces, and waits for the GIL after each. This one
    sends or reads it in one system call, which matters for decoded media while the trainer's thread is busy.
    """

    def __init__(self, stream: socket.socket) -> None:
        stream.setblocking(True)  # whatever the user has given to `socket.setdefaulttimeout`
        self.socket = stream

    def send(self, encoded: bytes) -> None:
        header = HEADER.pack(len(encoded))
        sent = self.socket.sendmsg([header, encoded])
        if sent < HEADER.size + len(encoded):  # a signal has interrupted the call, or the message is over 2 GB
            self.socket.sendall(header[sent:])
            self.socket.sendall(memoryview(encoded)[max(0, sent - HEADER.size) :])

    def poll(self, timeout: float = 0) -> bool:
        """Return whether a message, or the end of the stream, arrives within `timeout` seconds."""
        return bool(wait([self.socket], timeout))

    def receive(self) -> Any:
        """Return the next message. Raise EOFError if the other end has closed."""
        (length,) = HEADER.unpack(self._read(HEADER.size))
        return pickle.loads(self._read(length))

    def close(self) -> None:
        self.socket.close()

    def _read(self, length: int) -> bytes:
        pieces = []  # more than one only after a signal, or for a message of over 2 GB
        while length:
            piece = self.socket.recv(length, socket.MSG_WAITALL)
            if not piece:
                raise EOFError
            pieces.append(piece)
            length -= len(piece)
        return b"".join(pieces)
