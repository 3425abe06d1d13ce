"""A bucket's executable part, newly built or from a store."""
