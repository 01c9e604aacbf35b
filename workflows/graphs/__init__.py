"""Workflows declared as a DAG: a built-in body on the same journal as any other."""
