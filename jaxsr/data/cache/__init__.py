"""The on-disk cache of decoded images: its entries, their leases, and their eviction."""
