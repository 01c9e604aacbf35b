"""regrow doing the work, with default settings and every guarantee on."""
