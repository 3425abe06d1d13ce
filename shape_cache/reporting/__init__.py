"""What a run did, and why, as data and in a user's words."""
