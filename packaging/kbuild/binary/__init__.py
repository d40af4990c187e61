"""What a native file needs, offers and holds for GPUs, read without loading it."""

from kbuild.binary.elf import DamagedBinaryError, is_elf
from kbuild.binary.manylinux import platform_tag
from kbuild.binary.model import Binary, read_binary

__all__ = ["Binary", "DamagedBinaryError", "is_elf", "platform_tag", "read_binary"]
