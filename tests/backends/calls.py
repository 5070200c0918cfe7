"""Counts calls into a driver."""

from collections import Counter


class CallCounter(Counter):
    def __init__(self, monkeypatch):
        super().__init__()
        self._monkeypatch = monkeypatch

    def watch(self, owner, name, counts=lambda *_, **__: True):
        original = getattr(owner, name)

        def counted(*arguments, **options):
            if counts(*arguments, **options):
                self[name] += 1
            return original(*arguments, **options)

        self._monkeypatch.setattr(owner, name, counted)
