"""Small helpers that know nothing of models, buckets or torch."""
