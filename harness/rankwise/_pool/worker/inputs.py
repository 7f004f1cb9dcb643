"""The worker's local store: it fetches an action's inputs, and holds our edits of the action."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from buildgrid._protos.build.bazel.remote.execution.v2 import remote_execution_pb2 as api
from buildgrid._protos.build.bazel.remote.execution.v2.remote_execution_pb2_grpc import (
    ContentAddressableStorageStub,
)
from buildgrid._protos.google.bytestream.bytestream_pb2 import ReadRequest
from buildgrid._protos.google.bytestream.bytestream_pb2_grpc import ByteStreamStub

from ..config import INSTANCE

# casd serves two instances from one directory. INSTANCE goes on to the server; this one does not.
LOCAL_INSTANCE = "local"


class MissingInput(Exception):
    """The server has evicted a blob since the client checked for it."""

    def __init__(self, digest: Any) -> None:
        self.subject = f"blobs/{digest.hash}/{digest.size_bytes}"
        super().__init__(f"{self.subject} is incomplete; is the pool's --cache-size too small?")


class Inputs:
    def __init__(self, address: str) -> None:
        self.address = address
        channel = grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)])
        self._blobs = ContentAddressableStorageStub(channel)
        self._streams = ByteStreamStub(channel)

    def read(self, digest: Any) -> Iterator[bytes]:
        name = f"{INSTANCE}/blobs/{digest.hash}/{digest.size_bytes}"
        try:
            for response in self._streams.Read(ReadRequest(resource_name=name)):
                yield response.data
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.NOT_FOUND:
                raise MissingInput(digest) from error
            raise OSError(f"fetching inputs failed: {error.details()}") from error

    def command(self, action: Any) -> Any:
        return api.Command.FromString(b"".join(self.read(action.command_digest)))

    def put(self, message: Any) -> Any:
        data = message.SerializeToString()
        digest = api.Digest(hash=hashlib.sha256(data).hexdigest(), size_bytes=len(data))
        request = api.BatchUpdateBlobsRequest(
            instance_name=LOCAL_INSTANCE, requests=[{"digest": digest, "data": data}]
        )
        (response,) = self._blobs.BatchUpdateBlobs(request).responses
        if response.status.code:
            raise OSError(f"the worker's store refused a blob: {response.status.message}")
        return digest

    def empty_files(self, root: Any, chosen: Callable[[Any], bool]) -> Any:
        """Returns the tree in which each file whose digest is `chosen` has no contents."""

        def edit(digest: Any) -> Any:
            if digest.size_bytes == 0:
                return digest
            original = b"".join(self.read(digest))
            directory = api.Directory.FromString(original)
            for file in directory.files:
                if chosen(file.digest):
                    file.digest.CopyFrom(self.put(api.Directory()))
            for child in directory.directories:
                child.digest.CopyFrom(edit(child.digest))
            return digest if directory.SerializeToString() == original else self.put(directory)

        return edit(root)
