"""Messages, their receipts, and the lanes of held mail. None of it knows a cell."""
