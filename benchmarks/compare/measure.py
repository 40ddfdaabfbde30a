"""One pass of one contender: it is started, warmed up, and given its workloads."""

from collections.abc import Sequence

from benchmarks.compare.contenders import OURS, Contender, python_peer
from benchmarks.compare.node import ON_NODE, Restate
from benchmarks.compare.workloads import WORKLOADS, Figures, first_turns, warm_up
from benchmarks.rig import Rig


async def measure(
    name: str, workloads: Sequence[str], launcher: Sequence[str], scale: float
) -> list[Figures]:
    plan = [WORKLOADS[each] for each in workloads if name == "sojourn" or WORKLOADS[each].compared]
    plan = [each for each in plan if name != Restate.name or not each.watched]  # It cannot stream.
    results = []
    for setup in dict.fromkeys(setup for workload in plan for setup in workload.setups):
        async with Rig.open(setup.tls) as rig:
            contender = _contender(name, rig, setup.size, launcher)
            contender.scale = scale
            await contender.start()
            if not setup.size:
                results.append(await first_turns(contender))
            await warm_up(contender, setup.warm_up_turns)
            for workload in plan:
                if setup in workload.setups:
                    contender.watched = workload.watched
                    results.append(await workload.run(contender))
            if not setup.size:
                results.append({"rss": contender.rss_mib()})
    return results


def _contender(name: str, rig: Rig, size: int, launcher: Sequence[str]) -> Contender:
    if name in OURS:
        return OURS[name](rig, size, launcher)
    return ON_NODE[name](rig, size) if name in ON_NODE else python_peer(name, rig, size)
