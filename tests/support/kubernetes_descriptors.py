"""Regenerates `kubernetes_descriptors.bin`: `python -m tests.support.kubernetes_descriptors PATH/TO/kube-apiserver`.

The binary embeds the gzipped protobuf descriptors of the API. They are the Kubernetes authors', under Apache 2.0.
"""

import re
import sys
import zlib
from contextlib import suppress
from pathlib import Path

from google.protobuf import descriptor_pb2

OUTPUT = Path(__file__).parents[2] / "core/outgate/protocols/http/matchers/kubernetes_descriptors.bin"
# Stable versions only. The API server does not serve the others by default.
FILE_NAME = re.compile(r"k8s\.io/(api/\w+/v\d|apimachinery/pkg/(apis/meta/v1|(?!apis).*))/generated\.proto")


def extract_descriptors(binary: bytes) -> bytes:
    files = {}
    for match in re.finditer(rb"\x1f\x8b\x08\0\0\0\0\0\x02\xff", binary):
        with suppress(zlib.error):
            data = zlib.decompressobj(31).decompress(binary[match.start() : match.start() + 2**18])
            if FILE_NAME.fullmatch(name := data[2 : 2 + data[1]].decode("latin-1")):
                files[name] = descriptor_pb2.FileDescriptorProto.FromString(data)
    ordered = {}

    def add_after_dependencies(name: str) -> None:
        # The others are imported only for code generation options.
        files[name].dependency[:] = [dependency for dependency in files[name].dependency if dependency in files]
        for dependency in files[name].dependency:
            add_after_dependencies(dependency)
        ordered[name] = files[name]

    for name in sorted(files):
        add_after_dependencies(name)
    return zlib.compress(descriptor_pb2.FileDescriptorSet(file=ordered.values()).SerializeToString(), 9)


if __name__ == "__main__":
    OUTPUT.write_bytes(extract_descriptors(Path(sys.argv[1]).read_bytes()))
