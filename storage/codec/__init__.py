"""Values to checksummed msgpack, by their annotations.

A value comes back equal and of its annotated type, or is refused when it is written.
"""

from regrow.storage.codec.custom import Custom, StoredAs
from regrow.storage.codec.failures import ForeignError, decode_error, describe_error, encode_error
from regrow.storage.codec.registry import Codecs
from regrow.storage.codec.scope import signature_of
from regrow.storage.codec.shape import MAX_BYTES, MAX_DEPTH
from regrow.storage.codec.signature import Signature
from regrow.storage.codec.untyped import plain
from regrow.storage.codec.values import Codec
from regrow.storage.codec.wire import json_number, pack, readable, unpack

__all__ = [
    "MAX_BYTES",
    "MAX_DEPTH",
    "Codec",
    "Codecs",
    "Custom",
    "ForeignError",
    "Signature",
    "StoredAs",
    "decode_error",
    "describe_error",
    "encode_error",
    "json_number",
    "pack",
    "plain",
    "readable",
    "signature_of",
    "unpack",
]
