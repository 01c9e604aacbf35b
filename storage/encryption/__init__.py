"""Encryption of what the store holds. Nothing here imports `cryptography` until a key is given."""
