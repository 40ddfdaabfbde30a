"""Parses one HTTP/1.1 response, from bytes that arrive in any pieces."""

import httptools

MAX_HEAD_BYTES = 128 * 1024
"""No more may come without a byte of the body. This bounds interim responses and trailers too."""


class NotHttp(ConnectionError):
    """What the server sent cannot be parsed."""


class Response:
    """The parser calls the methods whose names begin with `on`."""

    def __init__(self) -> None:
        self.status = 0
        """It is 0 until the whole head has come."""
        self.headers: dict[str, str] = {}
        """The names are in lower case."""
        self.is_whole = self.keeps_alive = self.is_broken = False
        self._fields: dict[bytes, bytes] = {}
        self._pieces: list[bytes] = []
        self._bytes_without_body = 0
        # A reply has a chunk for each token, and these take one without running any Python.
        self.on_header, self.on_body = self._fields.__setitem__, self._pieces.append
        self._parser = httptools.HttpResponseParser(self)
        # Browsers and curl put up with these mistakes, so some servers make them.
        self._parser.set_dangerous_leniencies(
            lenient_headers=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )

    @property
    def ends_with_connection(self) -> bool:
        """Whether the head gives no other way to tell where the body ends."""
        is_chunked = "chunked" in self.headers.get("transfer-encoding", "").lower()
        return bool(self.status) and not is_chunked and "content-length" not in self.headers

    def feed(self, data: bytes) -> bytes:
        """Returns the part of the body that the data holds, up to any mistake in it."""
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.is_broken = True
        if body := b"".join(self._pieces):
            self._pieces.clear()
            self._bytes_without_body = 0
        else:
            self._bytes_without_body += len(data)
            self.is_broken |= self._bytes_without_body > MAX_HEAD_BYTES
        return body

    def close(self) -> None:
        """The parser and this refer to each other, which would leave both to the collector."""
        del self._parser

    def on_message_begin(self) -> None:
        if self.is_whole:
            raise NotHttp

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) not in range(100, 200):
            if not status:
                raise NotHttp
            self.status = status
            self.headers = {
                name.decode("latin-1").lower(): value.decode(errors="replace").strip()
                for name, value in self._fields.items()
            }
        self._fields.clear()

    def on_message_complete(self) -> None:
        if self.status:
            self.is_whole, self.keeps_alive = True, self._parser.should_keep_alive()
