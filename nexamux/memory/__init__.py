"""The ledger, the eviction policy and the pager."""
