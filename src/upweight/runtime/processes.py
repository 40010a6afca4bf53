"""Sharing work among the processes of a torchrun or accelerate launch.

All processes run the same program and hold the same state. Costly work is divided and its results
are gathered, so every statistic is global and every decision is the same everywhere. An error in
divided work is raised in all of them. In a single process, each function here is a plain call.
"""

import atexit
import heapq
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache, partial, wraps
from itertools import groupby
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from upweight.errors import OutOfStep, UserError

Arguments = ParamSpec("Arguments")
Item = TypeVar("Item")
Result = TypeVar("Result")

_SIZE_VARIABLES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
# One process may wait for a human judge. A process that dies is noticed by its closed socket.
_PATIENCE = timedelta(days=14)


@dataclass(frozen=True)
class World:
    """This process's rank, and the number of processes in the launch."""

    rank: int = 0
    count: int = 1
    channel: Any = None
    """A gloo group for Python objects, apart from the one that carries tensors."""


_ALONE = World()
_world = ContextVar("world", default=_ALONE)
"""Per thread. A new thread starts as a single process."""
_own_device: list[int] = []
"""The index of this process's accelerator, once it has joined a launch."""


def world() -> World:
    return _world.get()


def rank() -> int:
    return world().rank


def count() -> int:
    """How many processes share the work at hand: 1 within work that is already divided."""
    return world().count


def own_file(path: Path) -> Path:
    """A name that no other process writes to, since locks are unsound on network file systems."""
    return path.with_stem(f"{path.stem}-rank{rank()}") if rank() else path


@contextmanager
def together(device: str) -> Iterator[None]:
    """Work with the other processes of the launch, if any. Only the first one logs."""
    launched = any(int(os.environ.get(name) or 1) > 1 for name in _SIZE_VARIABLES)
    if not (launched and "MASTER_ADDR" in os.environ) or world().channel is not None:
        yield
        return
    joined, logger = _join(on_cpu=device == "cpu"), logging.getLogger("upweight")
    level = logger.level
    logger.setLevel(logging.ERROR if joined.rank else level)
    try:
        with acting_in(joined):
            yield
    except BaseException:
        if _own_device:  # NCCL would wait for ever for a process that has already failed.
            atexit.unregister(_leave)
        raise
    finally:
        logger.setLevel(level)


def use_own_device() -> None:
    """For a new thread, which would otherwise compute on the first GPU in every process."""
    if _own_device:
        import torch

        torch.accelerator.set_device_index(_own_device[0])


def gather(value: Result, among: World | None = None) -> list[Result]:
    """Every process's value, by rank. `among` reaches the others from within divided work."""
    among = among or world()
    if among.count == 1:
        return [value]
    from torch.distributed import all_gather_object

    values = [value] * among.count
    try:
        all_gather_object(values, value, among.channel)
    except RuntimeError as error:
        raise OutOfStep(f"Another process of this run has stopped ({error})") from error
    return values


def each(work: Callable[[], Result]) -> list[Result]:
    """Every process does `work` by itself, and gets the results of all."""
    if count() == 1:
        return [work()]
    result, error = None, None
    try:
        with acting_in(replace(world(), count=1)):
            result = work()
    except OutOfStep:
        raise
    except Exception as raised:
        error = raised
    # A user's mistake is raised as it is. Other errors may not survive pickling.
    sent = error if error is None or isinstance(error, UserError) else f"{error!r}"
    outcomes: list[tuple[Any, Any]] = gather((result, sent))
    for other, (_, failure) in enumerate(outcomes):
        if isinstance(failure, str):
            raise error if other == rank() and error else OutOfStep(f"Process {other}: {failure}")
    for _, failure in outcomes:
        if failure:
            raise failure
    return [result for result, _ in outcomes]


def on_first(work: Callable[[], Result]) -> Result:
    """The first process does `work`, such as writing a file, while the others wait."""
    if count() == 1:
        return work()
    results: list[Any] = each(lambda: None if rank() else work())
    return results[0]


def in_turn(work: Callable[[], Result]) -> Result:
    """Every process does `work` by itself, but only one at a time on each machine."""
    turns = gather(int(os.environ.get("LOCAL_RANK") or rank()))
    results: list[Result] = []

    def take(turn: int) -> None:
        if turn == turns[rank()]:
            results.append(work())

    for turn in sorted(set(turns)):
        each(partial(take, turn))
    return results[0]


def first_only(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`on_first`, as a decorator."""

    @wraps(function)
    def call(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        return on_first(lambda: function(*args, **keywords))

    return call


@contextmanager
def entered_by_first(context: AbstractContextManager[Result]) -> Iterator[Result | None]:
    """The first process holds `context`, such as a lock or a file. The others get None."""
    with ExitStack() as held:
        entered: list[Result] = []
        on_first(lambda: entered.append(held.enter_context(context)))
        yield entered[0] if entered else None
        on_first(held.close)


def spread(
    items: Sequence[Item],
    compute: Callable[[list[Item]], Sequence[Result]],
    key: Callable[[Item], Any],
    cost: Callable[[list[Item]], float],
) -> list[Result]:
    """`compute(items)`, with each process computing its share, which may be empty."""
    if count() == 1:
        return list(compute(list(items)))
    shares = divide(items, key, cost)
    own = [items[index] for index in shares[rank()]]
    found: dict[int, Result] = {}
    for share, results in zip(shares, each(lambda: compute(own)), strict=True):
        found.update(zip(share, results, strict=True))
    return [found[index] for index in range(len(items))]


def divide(
    items: Sequence[Item], key: Callable[[Item], Any], cost: Callable[[list[Item]], float]
) -> list[list[int]]:
    """Indices of `items` for each process, at about equal cost. Equal keys stay together.

    So do neighbouring keys where that is cheaper, as it is for prompts that open alike.
    """

    def cost_of(indices: list[int]) -> float:
        return cost([items[index] for index in indices])

    order = sorted(range(len(items)), key=lambda index: key(items[index]))
    bundles = [list(same) for _, same in groupby(order, lambda index: key(items[index]))]
    priced = [(cost_of(bundle), bundle) for bundle in bundles]
    shares = min(_balanced(priced), _in_order(priced), key=lambda own: max(map(cost_of, own)))
    return [sorted(share) for share in shares]


def _balanced(priced: Sequence[tuple[float, list[int]]]) -> list[list[int]]:
    loads = [(0.0, process) for process in range(count())]
    shares: list[list[int]] = [[] for _ in loads]
    for price, bundle in sorted(priced, key=lambda pair: -pair[0]):
        load, process = loads[0]
        heapq.heapreplace(loads, (load + price, process))
        shares[process] += bundle
    return shares


def _in_order(priced: Sequence[tuple[float, list[int]]]) -> list[list[int]]:
    shares: list[list[int]] = [[] for _ in range(count())]
    before, total = 0.0, sum(price for price, _ in priced) + 1
    for price, bundle in priced:
        shares[int(count() * (before + price / 2) / total)] += bundle
        before += price
    return shares


@contextmanager
def acting_in(inner: World) -> Iterator[None]:
    outer = _world.set(inner)
    try:
        yield
    finally:
        _world.reset(outer)


def with_own_channel() -> World:
    """A world with a new gloo group, for another thread. All processes must call this."""
    if count() == 1:
        return world()
    from torch import distributed

    return replace(world(), channel=distributed.new_group(backend="gloo", timeout=_PATIENCE))


def _leave() -> None:
    from torch import distributed

    if distributed.is_initialized():
        distributed.destroy_process_group()


@cache
def _join(on_cpu: bool) -> World:
    from accelerate import PartialState
    from torch import accelerator, distributed

    # With this on, transformers would leave the weights of all but the first process empty.
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
    state = PartialState(cpu=on_cpu or not accelerator.is_available())
    if state.device.type != "cpu":
        _own_device.append(accelerator.current_device_index())
    atexit.register(_leave)
    channel = distributed.new_group(backend="gloo", timeout=_PATIENCE)
    return World(state.process_index, state.num_processes, channel)
