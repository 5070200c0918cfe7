"""HTTP: each protocol is a translation to and from one internal request."""
