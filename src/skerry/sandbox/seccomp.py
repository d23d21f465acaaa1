"""A seccomp filter that blocks system calls that a model does not need."""

import platform
import struct

_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
# System call numbers, in the order of _ARCHITECTURES.
_BLOCKED_SYSCALLS = {
    # Memory that is not accounted to any process.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "mq_open": (240, 180),
    # Would bypass the core limit.
    "sched_setaffinity": (203, 122),
    # The user's keyring, which no namespace isolates.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # Kernel subsystems with a history of vulnerabilities.
    "bpf": (321, 280),
    "io_uring_setup": (425, 425),
    "perf_event_open": (298, 241),
    "ptrace": (101, 117),
    "userfaultfd": (323, 282),
}
_SOCKET_SYSCALL_NUMBERS, _AF_UNIX = (41, 198), 1
_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_GREATER_OR_EQUAL, _RETURN = 0x20, 0x15, 0x35, 0x06
_ALLOW, _DENY, _KILL = 0x7FFF0000, 0x00050001, 0x80000000


def is_platform_supported() -> bool:
    return platform.system() == "Linux" and platform.machine() in _ARCHITECTURES


def build_seccomp_filter() -> bytes:
    """Build a classic BPF program. An instruction is (opcode, jump if true, if false, constant)."""
    architecture_index, architecture = _ARCHITECTURES[platform.machine()]
    deny = (_RETURN, 0, 0, _DENY)
    instructions = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 1, 0, architecture), (_RETURN, 0, 0, _KILL)]
    instructions += [
        (_LOAD, 0, 0, 0),
        (_JUMP_IF_GREATER_OR_EQUAL, 0, 1, 0x40000000),
        deny,
    ]  # x32 ABI system calls
    for numbers in _BLOCKED_SYSCALLS.values():
        instructions += [(_JUMP_IF_EQUAL, 0, 1, numbers[architecture_index]), deny]
    # Some socket families, such as AF_VSOCK, are not isolated by network namespaces.
    instructions += [
        (_JUMP_IF_EQUAL, 0, 3, _SOCKET_SYSCALL_NUMBERS[architecture_index]),
        (_LOAD, 0, 0, 16),
        (_JUMP_IF_EQUAL, 1, 0, _AF_UNIX),
    ]
    instructions += [deny, (_RETURN, 0, 0, _ALLOW)]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in instructions)
