"""Where buckets are kept: a folder, perhaps with a remote behind it. None of it imports torch."""

from .bucket_file import FORMAT, Blobs, UnreadableBucket
from .local import Listing, Store
from .opening import open_store, store_folder

__all__ = ["FORMAT", "Blobs", "Listing", "Store", "UnreadableBucket", "open_store", "store_folder"]
