"""How a call reaches a bucket with no trace."""
