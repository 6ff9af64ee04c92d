"""Says how soon our mean training return reaches the one that a peer's runs end with.

python scripts/time_to_score.py OURS PEER
"""

import argparse
from statistics import mean

from a2c_ppo_acktr.analysis.groups import Group, group_runs
from a2c_ppo_acktr.analysis.runs import find_runs
from a2c_ppo_acktr.analysis.series import group_curve
from a2c_ppo_acktr.core.errors import UsageError


def by_environment(folder: str) -> dict[str, Group]:
    groups: dict[str, Group] = {}
    for group in group_runs(find_runs([folder])):
        if other := groups.get(group.env_name):
            raise UsageError(f"{folder} has both {other.label} and {group.title}. Keep one.")
        if cut := [r for r in group.runs if r.status not in (None, "finished") or not r.steps]:
            raise UsageError(f"{cut[0].folder} has not finished. Resume it, or move it away.")
        groups[group.env_name] = group
    return groups


def show_ending(side: str, group: Group) -> tuple[float, float]:
    ends = [(run.score("training") or 0.0, run.episodes.seconds[-1]) for run in group.runs]
    score, seconds = (mean(column) for column in zip(*ends, strict=True))
    each = "; ".join("{:,.0f} in {:,.0f} s".format(*end) for end in ends)
    print(f"  {side}: {score:,.0f} in {seconds:,.0f} s ({each})")
    return score, seconds


def compare(ours: Group, peer: Group) -> None:
    print(ours.env_name)
    show_ending("ours", ours)
    target, seconds = show_ending("peer", peer)
    curve = group_curve(ours, "time", "return", None)
    if curve and len(reached := curve.mean.x[curve.mean.y >= target]):
        print(f"  reached after {reached[0]:,.0f} s, {seconds / reached[0]:.1f} times as soon")
    else:
        print("  not reached")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ours", help="a folder of runs")
    parser.add_argument("peer", help="a folder of runs or Monitor files")
    arguments = parser.parse_args()
    try:
        ours, peers = by_environment(arguments.ours), by_environment(arguments.peer)
    except UsageError as error:
        parser.error(str(error))
    if missing := peers.keys() - ours.keys():
        parser.error(f"{arguments.ours} has no run on {', '.join(sorted(missing))}.")
    for name, peer in peers.items():
        compare(ours[name], peer)


if __name__ == "__main__":
    main()
