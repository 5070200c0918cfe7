"""A Ray cluster's nodes as devices. The daemon's side starts at `cluster.py`, and a node's at `host.py`."""
