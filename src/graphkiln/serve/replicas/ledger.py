"""Where a replica that starts late, or missed an order, reads what it must hold."""

from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


class Ledger:
    """A value that the server writes and any replica can read, for as long as the server lives."""

    def __init__(self, value: Any) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._keeper = ray.remote(_Keeper).options(num_cpus=0, scheduling_strategy=here).remote([ray.put(value)])

    async def write(self, value: Any) -> None:
        await self._keeper.write.remote([ray.put(value)])

    async def read(self) -> Any:
        [reference] = await self._keeper.read.remote()
        return await reference


class _Keeper:
    """It holds a reference, in a list so that Ray does not follow it. The value would bring in all of our code."""

    def __init__(self, box: list[Any]) -> None:
        self._box = box

    def write(self, box: list[Any]) -> None:
        self._box = box

    def read(self) -> list[Any]:
        return self._box
