"""Where buckets are kept. A new kind of store implements `Store` in a module beside `local`."""

from .bucket_file import FORMAT
from .interface import Blobs, Listing, Store, UnreadableBucket
from .local import LocalStore
from .opening import open_store, store_folder

__all__ = ["FORMAT", "Blobs", "Listing", "LocalStore", "Store", "UnreadableBucket", "open_store", "store_folder"]
