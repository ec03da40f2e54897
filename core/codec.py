"""The last step between a record that holds users' values and the store."""

import hashlib
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from perdure.core.errors import Invalid

T = TypeVar("T")


class Codec:
    """Stores records as readable JSON objects and arrays. A subclass may seal each into a JSON string."""

    key_ids: tuple[str, ...] = ()
    """Public names of the keys that it reads with; it writes with the first."""

    def seal(self, data: bytes) -> bytes:
        return data

    def unseal(self, data: bytes) -> bytes:
        raise Invalid(
            "this store holds encrypted values; pass codec=Encrypted(keys) with the key that wrote them"
        )

    def pack(self, record: Any) -> Raw:
        return Raw(self.seal(_encode(record)))

    def unpack(self, blob: Raw, decoder: "msgspec.json.Decoder[T]") -> T:
        return decoder.decode(self.unseal(bytes(blob)) if memoryview(blob)[0] == _QUOTE else blob)


_encode = msgspec.json.Encoder().encode
_QUOTE = ord('"')


def digest(*parts: object) -> str:
    """A short one-way name for the parts, which must not hold NUL."""
    return hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=16).hexdigest()
