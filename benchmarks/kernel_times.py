"""Where a call's device time goes, by torch's profiler, which sees every launch in the process."""

import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

import cukern as ck
from benchmarks.tables import Table

REPEATS = 3


def device_events(call: Callable[[], Any]) -> list[Any]:
    """The call's kernels and copies, in the order of their starts."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profiler:
        call()
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sorted(events, key=lambda event: event.time_range.start)


def own_microseconds(events: Sequence[Any]) -> list[float]:
    """A kernel that starts early waits for the one ahead, so each is charged only from that one's end."""
    own, busy_until = [], events[0].time_range.start
    for event in events:
        own.append(max(event.time_range.end - max(event.time_range.start, busy_until), 0))
        busy_until = max(busy_until, event.time_range.end)
    return own


def print_profile(call: Callable[[], Any], plain_call: Callable[[], Any], *, each_launch: bool) -> None:
    """`plain_call` launches what `call` does, but with no graph, so that `ck.explain` can name ops and variants."""
    labels: dict[str, deque[tuple[str, str]]] = defaultdict(deque)
    for op in ck.explain(plain_call).calls:
        for launch in op.launches:
            choices = (
                name if value is True else str(value) for name, value in launch.variant.items() if value is not False
            )
            labels[launch.kernel].append((op.op, " ".join(choices)))

    events = device_events(lambda: [call() for _ in range(REPEATS)])
    count, extra = divmod(len(events), REPEATS)
    if extra or not count:
        raise SystemExit(f"the profiler saw {len(events)} launches in {REPEATS} equal calls")

    own, busy_until = own_microseconds(events), max(event.time_range.end for event in events)
    groups: dict[tuple[str, ...], list[float]] = defaultdict(list)
    for i, event in enumerate(events[:count]):
        name, variant = labels[event.name].popleft() if labels[event.name] else ("", "")
        microseconds = statistics.median(own[i::count])
        groups[event.name[:40], variant, name].append(microseconds)
        if each_launch:
            print(f"{i:4} {microseconds:7.1f} us  {name}: {event.name} {variant}")

    busy, whole = sum(map(sum, groups.values())), busy_until - events[-count].time_range.start
    print(f"\n{count} launches, busy for {busy / 1e3:.2f} ms; the last call took {whole / 1e3:.2f} ms\n")
    table = Table("kernel", "variant", "op", "launches", "ms", "share")
    for key, times in sorted(groups.items(), key=lambda item: -sum(item[1])):
        table.row(*key, len(times), f"{sum(times) / 1e3:.3f}", f"{sum(times) / busy:.1%}")
