"""Just enough HTTP/2 to do what no gRPC library will, such as leaving a message unfinished."""

import contextlib
import select
import ssl

DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
CONTINUATION = 9
ACK, END_STREAM, END_HEADERS, PADDED, PRIORITY = 1, 1, 4, 8, 32
INITIAL_WINDOW_SIZE, DEFAULT_WINDOW, FRAME_BYTES = 4, 65535, 16384


def frame(kind, flags=0, stream=0, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS)


def integer(value, prefix_bits):
    """As HPACK writes it."""
    full = (1 << prefix_bits) - 1
    if value < full:
        return bytes([value])
    digits, value = [full], value - full
    while value >= 128:
        digits.append(value % 128 + 128)
        value //= 128
    return bytes([*digits, value])


def header_block(method, extra=None):
    fields = {":method": "POST", ":scheme": "http", ":path": f"/{method}", ":authority": "a"}
    fields |= {"content-type": "application/grpc", "te": "trailers", **(extra or {})}
    return b"".join(
        b"\0" + b"".join(integer(len(text), 7) + text.encode() for text in field)
        for field in fields.items()
    )


def opening(method, stream=1, extra=None):
    return frame(HEADERS, END_HEADERS, stream, header_block(method, extra))


def frames_from(connection):
    """Yields the kind, flags, stream and payload of each, until the server hangs up."""
    with contextlib.suppress(ConnectionError, ssl.SSLError), connection.makefile("rb") as reader:
        while head := reader.read(9):
            yield head[3], head[4], int.from_bytes(head[5:]), reader.read(int.from_bytes(head[:3]))


def kinds_of_frames(data):
    kinds = []
    while data:
        kinds.append(data[3])
        data = data[9 + int.from_bytes(data[:3]) :]
    return kinds


class UnfinishedCall:
    """The one call of a connection."""

    def __init__(self, connection, method, announced):
        self._connection = connection
        self._credit = [DEFAULT_WINDOW, DEFAULT_WINDOW]  # of the connection, and of the stream
        self._initial_window = DEFAULT_WINDOW
        self._ended = False
        connection.sendall(GREETING + opening(method))
        self._send_data(b"\0" + announced.to_bytes(4))

    def send(self, count):
        """Sends that many more bytes of the message, unless the server ends the call."""
        while count and not self._ended:
            if (size := min(count, FRAME_BYTES, *self._credit)) > 0:
                self._send_data(bytes(size))
                count -= size
            else:
                self._receive()

    def was_ended(self):
        while not self._ended and select.select([self._connection], [], [], 0)[0]:
            self._receive()
        return self._ended

    def _send_data(self, data):
        self._credit = [credit - len(data) for credit in self._credit]
        self._connection.sendall(frame(DATA, stream=1, payload=data))

    def _read(self, count):
        data = b""
        while len(data) < count:
            data += (piece := self._connection.recv(count - len(data)))
            assert piece, "the server hung up"
        return data

    def _receive(self):
        head = self._read(9)
        kind, flags, stream = head[3], head[4], int.from_bytes(head[5:])
        payload = self._read(int.from_bytes(head[:3]))
        self._ended = kind in (HEADERS, RST_STREAM, GOAWAY)
        if kind == WINDOW_UPDATE:
            self._credit[stream] += int.from_bytes(payload)
        elif kind == PING and not flags & ACK:
            self._connection.sendall(frame(PING, ACK, payload=payload))
        elif kind == SETTINGS and not flags & ACK:
            for at in range(0, len(payload), 6):
                if int.from_bytes(payload[at : at + 2]) == INITIAL_WINDOW_SIZE:
                    window = int.from_bytes(payload[at + 2 : at + 6])
                    self._credit[1] += window - self._initial_window
                    self._initial_window = window
            self._connection.sendall(frame(SETTINGS, ACK))
