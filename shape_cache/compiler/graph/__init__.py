"""What Dynamo has traced: whether it may become a bucket, and what it assumes and changes."""
