"""Reading .zst files. pyarrow's reader refuses `zstd --long`, and zstandard's misses a cut."""

import io
from typing import Any, BinaryIO

import zstandard

_LARGEST_WINDOW = 1 << 31  # of `zstd --long=31`, the most that the format's own tool writes
# Small, because each byte may expand 32,768 times.
_INPUT_BYTES = 1 << 11


class ZstdReader(io.RawIOBase):
    """All the frames of a file, end to end. A file that ends within one is an EOFError."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW)
        self._frame = self._decompressor.decompressobj()
        self._output = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._output.readinto(buffer)):
            data = self._frame.unused_data or self._file.read(_INPUT_BYTES)
            if not data:
                if self._frame.eof:
                    return 0
                raise EOFError("it ends in the middle of a zstd frame")
            if self._frame.eof:
                self._frame = self._decompressor.decompressobj()
            self._output = io.BytesIO(self._frame.decompress(data))
        return count
