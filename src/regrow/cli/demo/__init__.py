"""`regrow demo`: a shop whose process is killed, and an audit that finds nothing lost."""
