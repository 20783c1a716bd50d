"""ClickHouse's compressed blocks: a checksum, a method, two sizes, and then the data."""

import struct

import lz4.block
from clickhouse_cityhash.cityhash import CityHash128

from .errors import refusal

_CHECKSUM_SIZE = 16
_HEADER = struct.Struct("<BII")
_LZ4 = 0x82
_NONE = 0x02
_BLOCK_SIZE = 1 << 20


def _checksum(block: bytes) -> bytes:
    return struct.pack("<QQ", *divmod(CityHash128(block), 1 << 64))


def compress(data: bytes) -> bytes:
    pieces = []
    for start in range(0, len(data), _BLOCK_SIZE):
        plain = data[start : start + _BLOCK_SIZE]
        packed = lz4.block.compress(plain, store_size=False)
        block = _HEADER.pack(_LZ4, _HEADER.size + len(packed), len(plain)) + packed
        pieces += [_checksum(block), block]
    return b"".join(pieces)


def decompress(data: bytes) -> bytes:
    pieces = []
    end = 0
    while end < len(data):
        start = end + _CHECKSUM_SIZE
        if start + _HEADER.size > len(data):
            raise refusal(33, "CANNOT_READ_ALL_DATA", "Cannot read a compressed block's header")
        method, size, plain_size = _HEADER.unpack_from(data, start)
        if method not in (_LZ4, _NONE):
            raise refusal(432, "UNKNOWN_CODEC", f"Unknown codec family code: {method}")
        block = data[start : start + size]
        if len(block) < max(size, _HEADER.size):
            raise refusal(33, "CANNOT_READ_ALL_DATA", "Cannot read all of a compressed block")
        if _checksum(block) != data[end:start]:
            raise refusal(40, "CHECKSUM_DOESNT_MATCH", "Checksum doesn't match: corrupted data")
        payload = block[_HEADER.size :]
        if method == _LZ4:
            try:
                payload = lz4.block.decompress(payload, uncompressed_size=plain_size)
            except lz4.block.LZ4BlockError as error:
                raise refusal(271, "CANNOT_DECOMPRESS", str(error)) from error
        pieces.append(payload)
        end = start + size
    return b"".join(pieces)
