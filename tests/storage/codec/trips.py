"""Ways out and back. Each reads with codecs of its own, as another process would."""

import json

from regrow.storage.codec import Codecs, json_number, plain, readable


def stored(annotation, value):
    return Codecs().value(annotation).encode(value, "It")


def round_trip(annotation, value, read_as=None):
    return Codecs().value(read_as or annotation).decode(stored(annotation, value), "It")


def migrated(annotation, value):
    """Through a `migrate` that changes nothing."""
    return Codecs().value(annotation).from_plain(plain(stored(annotation, value), "It"), "It")


def typed(annotation, text):
    return Codecs().value(annotation).from_plain(json.loads(text, parse_float=json_number), "It")


def shown(annotation, value):
    return json.dumps(readable(stored(annotation, value)), allow_nan=False)
