"""Runs nvcc's phases ourselves, as `nvcc -dryrun` lists them, on trimmed text.

nvcc reads torch's headers twice for the host and once more for each architecture. Taking over between
its preprocessor and the rest shortens every reading, lets architectures compile side by side, and
gives a key that is the same for every Python.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from kbuild.launcher import trim
from kbuild.launcher.context import Context
from kbuild.launcher.store import Compiled
from kbuild.launcher.unit import digest, joined, text_of
from kbuild.launcher.view import ShortcutError
from kbuild.launcher.workshop import OBJECT, Workshop, identity

_PREPROCESSES = re.compile(r' -E .* -o "([^"/]+\.ii)"\s*$')


def _phases(shop: Workshop) -> tuple[Workshop, list[str]]:
    """The shell commands, and a workshop with the variables that they expect."""
    call, source = shop.portable.call, shop.portable.source
    listing = shop.run(
        [shop.context.program("nvcc"), *call.words(), "-dryrun", "--keep", source, "-o", OBJECT]
    )
    variables, phases = dict(call.variables), []
    for line in re.findall(r"^#\$ (.*)", os.fsdecode(listing), re.MULTILINE):
        if assignment := re.match(r"(\w+)=(.*)", line):
            variables[assignment[1]] = assignment[2]
        elif not line.startswith("rm "):
            # The names of file-local kernels are made from this path.
            phases.append(
                re.sub(r'(--orig_src_file_name ("[^"]*") --orig_src_path_name )"[^"]*"', r"\1\2", line)
            )
    return replace(shop, portable=replace(shop.portable, call=replace(call, variables=variables))), phases


def _stages(phases: list[str]) -> list[list[list[str]]]:
    """Stages run in turn. Each holds chains of phases that may run at once: one chain an architecture."""
    stages: list[list[list[str]]] = []
    in_device_stage = False
    for phase in phases:
        program = phase.split()[0]
        # The first cicc of older toolkits writes the module's id, which the others read.
        if "cicc" in program and "--gen_module_id_file" not in phase:
            stages += [] if in_device_stage else [[]]
            stages[-1].append([phase])
            in_device_stage = True
        elif "ptxas" in program and in_device_stage:
            stages[-1][-1].append(phase)
        else:
            stages.append([[phase]])
            in_device_stage = False
    return stages


def compile_cuda(shop: Workshop, host: str) -> Compiled:
    context = shop.context
    shop, phases = _phases(shop)
    preprocessing = {phase: match[1] for phase in phases if (match := _PREPROCESSES.search(phase))}
    if not preprocessing:
        raise ShortcutError("this nvcc's phases are not understood")
    files: dict[str, object] = {}
    sizes = []

    def preprocess(phase: str) -> str:
        shop.run(["sh", "-c", phase], urgency=Context.BRIEF)
        unit = shop.read_unit(preprocessing[phase])
        files.update(unit.files)
        sizes.append(len(text_of(unit.pieces, "project")))
        pieces = trim.trimmed(unit.pieces)
        (shop.folder / preprocessing[phase]).write_bytes(joined(pieces))
        return digest(pieces)

    def run_chain(chain: list[str]) -> bytes:
        warnings = b""
        for phase in chain:
            warnings += shop.run(
                ["sh", "-c", phase], memory=context.memory_for(shop.portable.call), urgency=max(sizes)
            )
            if written := re.search(r'cicc.* -o "([^"/]+\.ptx)"', phase):
                # -lineinfo names each file by its full path, and ptxas adds the date of any that it finds.
                ptx = shop.folder / written[1]
                ptx.write_bytes(ptx.read_bytes().replace(os.fsencode(f'"{shop.folder}/'), b'"kbuild/'))
        return warnings

    with ThreadPoolExecutor(context.slots.jobs) as pool:

        def build() -> bytes:
            stages = _stages([phase for phase in phases if phase not in preprocessing])
            return b"".join(warnings for stage in stages for warnings in pool.map(run_chain, stage))

        digests = list(pool.map(preprocess, preprocessing))
        flags = [flag for flag in shop.portable.code_flags if flag != shop.portable.call.last("-ccbin")]
        content = (identity(context, context.program("nvcc")), identity(context, host), flags, digests)
        return shop.by_content(content, sorted(files), build)
