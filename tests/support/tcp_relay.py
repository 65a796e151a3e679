"""A loopback TCP relay that can drop traffic without closing anything."""

import asyncio
from contextlib import suppress


class TcpRelay:
    """While `is_silent`, a connection that receives data discards it, and forwards nothing afterwards."""

    def __init__(self, target_port: int) -> None:
        self.is_silent = False
        self.connection_count = 0
        self._target_port = target_port
        self._writers: list[asyncio.StreamWriter] = []

    async def __aenter__(self) -> TcpRelay:
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._server.close()
        self.reset_connections()

    def reset_connections(self) -> None:
        while self._writers:
            self._writers.pop().transport.abort()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.connection_count += 1
        self._writers.append(writer)
        target_reader, target_writer = await asyncio.open_connection("127.0.0.1", self._target_port)
        self._writers.append(target_writer)
        await asyncio.gather(self._copy_stream(reader, target_writer), self._copy_stream(target_reader, writer))

    async def _copy_stream(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while (data := await source.read(65536)) and not self.is_silent:
                sink.write(data)
        if not self.is_silent:
            sink.close()
