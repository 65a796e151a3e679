"""A gRPC server on port 9000 that responds to every call with the health status SERVING."""

import socketserver

from jh2.config import H2Configuration
from jh2.connection import H2Connection
from jh2.events import StreamEnded

SERVING = b"\0\0\0\0\2\x08\x01"


class Health(socketserver.BaseRequestHandler):
    def handle(self):
        connection = H2Connection(H2Configuration(client_side=False))
        connection.initiate_connection()
        while data := self.request.recv(65536):
            for event in connection.receive_data(data):
                if isinstance(event, StreamEnded):
                    connection.send_headers(event.stream_id, [(":status", "200"), ("content-type", "application/grpc")])
                    connection.send_data(event.stream_id, SERVING)
                    connection.send_headers(event.stream_id, [("grpc-status", "0")], end_stream=True)
            self.request.sendall(connection.data_to_send())


socketserver.ThreadingTCPServer(("", 9000), Health).serve_forever()
