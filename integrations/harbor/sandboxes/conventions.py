"""What every sandbox does alike."""

from dataclasses import dataclass, field

TIMED_OUT, CANNOT_RUN = 124, 126
"""Exit codes, as `timeout` and a shell give them."""
OUTPUT_LIMIT = 4 << 20
"""Bytes kept of each stream on this machine: the first half and the last."""
LOG_FOLDERS = ("/logs/agent", "/logs/verifier", "/logs/artifacts")


@dataclass
class Output:
    limit: int = OUTPUT_LIMIT
    head: bytearray = field(default_factory=bytearray)
    tail: bytearray = field(default_factory=bytearray)
    size: int = 0

    def add(self, data: bytes) -> None:
        room = self.limit // 2 - len(self.head)
        self.head += data[:room]
        self.tail += data[room:]
        del self.tail[: -self.limit // 2]
        self.size += len(data)

    def whole(self) -> bytes:
        cut = self.size - len(self.head) - len(self.tail)
        return bytes(self.head + (f"\n[{cut} bytes left out]\n".encode() if cut > 0 else b"") + self.tail)
