"""The structures and enumerations of cuda.h that the simulator reads."""

import ctypes
from enum import IntEnum

_CTYPES_BY_LETTER = {"p": ctypes.c_size_t, "i": ctypes.c_int, "u": ctypes.c_uint}


def _define_struct(description):
    """Returns a ctypes.Structure with the fields in `description`, each written as `letter:name`."""
    fields = [(name, _CTYPES_BY_LETTER[letter]) for letter, name in (field.split(":") for field in description.split())]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})


def _describe_copy_fields(side):
    names = "p:x p:y p:z p:lod i:type p:host p:device p:array p:reserved p:pitch p:height"
    return names.replace(":", f":{side}_")


KernelParams = _define_struct(
    "p:function u:grid_x u:grid_y u:grid_z u:block_x u:block_y u:block_z u:shared_bytes p:arguments p:extra"
)
LaunchConfig = _define_struct(
    "u:grid_x u:grid_y u:grid_z u:block_x u:block_y u:block_z u:shared_bytes p:stream p:attributes u:attribute_count"
)
Copy3D = _define_struct(f"{_describe_copy_fields('source')} {_describe_copy_fields('target')} p:width p:height p:depth")
MemsetParams = _define_struct("p:target p:pitch u:value u:element_size p:width p:height")
ConditionalParams = _define_struct("p:handle i:type u:size p:bodies p:context")
PoolProperties = _define_struct("i:allocation_type i:handle_types i:location_type i:location p:security p:max_size")
UpdateResult = _define_struct("i:result p:node p:from_node")

NODE_PARAMS_OFFSET = 16  # Of the union in CUgraphNodeParams.
COPY_PARAMS_OFFSET = 16  # Of the CUDA_MEMCPY3D in CUDA_MEMCPY_NODE_PARAMS, after its context.
LAUNCH_ATTRIBUTE_SIZE = 72
COOPERATIVE_ATTRIBUTE = 2
PRIORITY_ATTRIBUTE = 8


class NodeType(IntEnum):
    KERNEL = 0
    MEMCPY = 1
    MEMSET = 2
    HOST = 3
    GRAPH = 4
    EMPTY = 5
    MEM_ALLOC = 10
    MEM_FREE = 11
    CONDITIONAL = 13


class ConditionalType(IntEnum):
    IF = 0
    WHILE = 1
    SWITCH = 2
