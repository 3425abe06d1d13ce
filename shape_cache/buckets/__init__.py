"""What a bucket is and what it covers, as data and in words. None of it imports torch."""
