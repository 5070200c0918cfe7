"""What follows when a device fails, or another program takes its memory."""

import logging

from nexamux.engine.placer import Placer
from nexamux.engine.scheduler import S, Scheduler
from nexamux.errors import DeviceError, DeviceFullError, NoNodeError
from nexamux.memory.memory import Memory
from nexamux.memory.pager import Pager
from nexamux.memory.spread import Spread

log = logging.getLogger(__name__)

_MOST_NOTICES = 3


def attend_to_fault(
    pager: Pager, memory: Memory, scheduler: Scheduler[S], placer: Placer[S], now: float
) -> list[S]:
    """Returns the sequences that had begun on a device that is now lost. No step may be in flight there.

    The CPU, and a local device with no other to take over, stay in use: the next request tries them afresh.
    """
    fault, pager.fault = pager.fault, None
    if not fault or pager.lost:
        return []
    if pager.remote:
        return _lose(pager, str(fault), memory, scheduler, placer)
    if isinstance(fault, DeviceFullError):
        log.warning("%s", fault)
        pager.shrink(fault)
        placer.note_shrinking(now)
    elif pager.device.backend != "cpu" and (successors := memory.successors(pager)):
        left = " and ".join(memory.pagers[at].device.name for at in successors)
        notice = f"{str(fault).rstrip('.')}. Until the daemon is restarted, requests run on {left}."
        return _lose(pager, notice, memory, scheduler, placer)
    return []


def no_room(memory: Memory, model: Spread, tokens: int = 0) -> DeviceError:
    if not memory.usable:
        problem = f"No node is left to run {model.name}."
    else:
        problem = f"There is no room for {f'{tokens} tokens of ' * bool(tokens)}{model.name} now."
    notices = [pager.notice for pager in memory.pagers if pager.notice]
    return (NoNodeError if memory.remote else DeviceError)(" ".join([problem, *notices[:_MOST_NOTICES]]))


def _lose(pager: Pager, notice: str, memory: Memory, scheduler: Scheduler[S], placer: Placer[S]) -> list[S]:
    """Its sequences are parked, to go to the other devices."""
    affected = [s for s in scheduler.sequences if any(part.pager is pager for part in s.model.parts)]
    begun = [s for s in affected if s.kv_blocks or (len(s.tokens) > s.prompt_tokens and not pager.remote)]
    for sequence in affected:
        memory.kv.release(sequence)
        placer.park(sequence)
    memory.lose(pager, notice)
    log.error("%s is out of use. %s", pager.device.name, notice)
    return begun
