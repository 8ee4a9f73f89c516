"""verify: check every record of a root and follow every reference; on request, repair."""

from shardline import storage
from shardline.records.answers import Damage, Repair, Verification
from shardline.registry import damage
from shardline.registry.damage.finding import Quarantine
from shardline.registry.damage.stored import shard_users
from shardline.roots import marker


def verify(root: str) -> Verification:
    """Changes nothing."""
    marker.require(root)
    found: dict[str, Damage] = {}
    for find in damage.ALL:
        for finding in find(root):
            found.setdefault(finding.damage.path, finding.damage)
    shards = shard_users(root)
    records = sum(shard.records for shard in shards)
    return Verification(
        ok=not found, shards=len(shards), records=records, damaged=[*found.values()]
    )


def repair(root: str) -> Verification:
    """Sets damaged files aside and restores what can be derived. It deletes nothing."""
    marker.require(root)
    quarantine, repaired = Quarantine(root), []
    for find in damage.ALL:
        for finding in find(root):
            path, problem = finding.damage.path, finding.damage.problem
            repaired.append(Repair(path=path, problem=problem, action=finding.repair(quarantine)))
    folder = storage.join(root, quarantine.folder) if quarantine.is_used else None
    return verify(root).replace(repaired=repaired, set_aside=folder)
