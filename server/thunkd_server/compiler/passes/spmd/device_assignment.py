"""The replica and partition counts of a module, and the devices that participate in each collective."""

from collections.abc import Iterable
from dataclasses import dataclass

from thunkd.errors import InvalidModuleError
from thunkd_server.compiler.passes.spmd.sharding_parser import check_device_count
from thunkd_server.hlo.ir import Instruction, Module

DeviceGroups = list[list[int]]

# How the ids in a collective's groups or pairs are interpreted (XLA's CollectiveOpGroupMode).
_CROSS_REPLICA, _CROSS_PARTITION, _FLATTENED_ID, _CROSS_REPLICA_AND_PARTITION = range(4)


def _get_group_mode(collective: Instruction) -> int:
    attrs = collective.attrs
    if not attrs["has_channel"]:
        return _CROSS_REPLICA
    if "use_global_device_ids" not in attrs:
        return _CROSS_PARTITION
    return _FLATTENED_ID if attrs["use_global_device_ids"] else _CROSS_REPLICA_AND_PARTITION


def _get_id_groups(collective: Instruction) -> tuple[tuple[int, ...], ...]:
    return collective.attrs.get("replica_groups") or collective.attrs.get("source_target_pairs", ())


def infer_group_size(collective: Instruction) -> int | None:
    """Returns the group size that the shapes of `collective` imply, or None."""
    if collective.opcode == "all-to-all" and collective.attrs["dimension"] is None:
        return len(collective.operands)
    if collective.opcode not in ("all-gather", "reduce-scatter"):
        return None
    dimension = collective.attrs["dimension"]
    sizes = collective.operands[0].shape.dims[dimension], next(collective.shape.iter_leaves())[1].dims[dimension]
    return max(sizes) // min(sizes) if min(sizes) else None


@dataclass(frozen=True)
class DeviceAssignment:
    """A device's id is replica * `partition_count` + partition."""

    replica_count: int
    partition_count: int

    @staticmethod
    def from_module(module: Module, collectives: Iterable[Instruction], mesh_size: int) -> "DeviceAssignment":
        """A serialized module declares no counts, so this uses the least that `mesh_size` and `collectives` require."""
        required_counts = dict.fromkeys(
            (_CROSS_REPLICA, _CROSS_PARTITION, _FLATTENED_ID, _CROSS_REPLICA_AND_PARTITION), 1
        )
        for collective in filter(lambda instruction: instruction.operands, collectives):
            group_mode = _get_group_mode(collective)
            listed_count = max(
                (member_id + 1 for id_group in _get_id_groups(collective) for member_id in id_group), default=0
            )
            implied_size = None if group_mode == _CROSS_REPLICA_AND_PARTITION else infer_group_size(collective)
            required_counts[group_mode] = max(required_counts[group_mode], listed_count or implied_size or 1)
        replica_count = (
            module.replica_count
            if module.replica_count > 1
            else max(required_counts[_CROSS_REPLICA], required_counts[_CROSS_REPLICA_AND_PARTITION])
        )
        partition_count = max(module.num_partitions, mesh_size)
        if partition_count == 1:
            partition_count = max(
                required_counts[_CROSS_PARTITION], -(-required_counts[_FLATTENED_ID] // replica_count)
            )
        check_device_count(replica_count * partition_count)
        return DeviceAssignment(replica_count, partition_count)

    @property
    def device_count(self) -> int:
        return self.replica_count * self.partition_count

    def get_device_groups(self, collective: Instruction) -> DeviceGroups:
        """Returns the replica groups or source-target pairs of `collective` as device ids."""
        group_mode, id_groups = _get_group_mode(collective), _get_id_groups(collective)
        id_count = {_CROSS_PARTITION: self.partition_count, _FLATTENED_ID: self.device_count}.get(
            group_mode, self.replica_count
        )
        listed_ids = {member_id for id_group in id_groups for member_id in id_group}
        has_groups = "replica_groups" in collective.attrs
        must_cover = has_groups and collective.opcode != "collective-broadcast"
        if max(listed_ids, default=0) >= id_count or (must_cover and 0 < len(listed_ids) < id_count):
            raise InvalidModuleError(
                f"{collective.format_description()}: it must be over the {id_count} ids that the module has"
            )
        if has_groups and not id_groups:
            id_groups = (tuple(range(id_count)),)
        partitions, partition_count = range(self.partition_count), self.partition_count
        if group_mode == _CROSS_REPLICA:
            return [
                [replica * partition_count + partition for replica in ids]
                for ids in id_groups
                for partition in partitions
            ]
        if group_mode == _CROSS_PARTITION:
            return [
                [replica * partition_count + partition_id for partition_id in ids]
                for ids in id_groups
                for replica in range(self.replica_count)
            ]
        if group_mode == _CROSS_REPLICA_AND_PARTITION:
            return [
                [replica * partition_count + partition for replica in ids for partition in partitions]
                for ids in id_groups
            ]
        return [list(ids) for ids in id_groups]
