"""The store: its protocol, SQLite and PostgreSQL, group commit, the codec and migrations."""
