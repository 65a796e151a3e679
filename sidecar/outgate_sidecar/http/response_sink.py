"""The base of an `AgentStream` whose response the sidecar consumes itself."""

from outgate_sidecar.http.streams import HeaderBlock


class ResponseSink:
    """Ignores what only a real client needs: interim responses, flow control and flushing."""

    def set_reading(self, reading: bool) -> None:
        pass

    def send_interim(self, status: int, reason: bytes, headers: HeaderBlock) -> None:
        pass

    def send_continue(self) -> None:
        pass

    def flush(self) -> None:
        pass
