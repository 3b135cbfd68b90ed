"""What kernels are written in. They import it as `nl`, and its scalar types by name.

| Module | Has | Runs on |
|---|---|---|
| `core`, `loops`, `operands`, `lookups` | Types, pointers, arithmetic, loops, arguments | both |
| `groups`, `grid_stride` | What lets one body serve a CPU task and a block or warp | both |
| `cpu` | SIMD vectors, byte dot products, waiting | the CPU |
| `cuda` | PTX instructions, collectives, tensor cores | a GPU |
"""

# ruff: noqa: F403
from numbakern.runtime.lang.core import *
from numbakern.runtime.lang.cpu import floats as _defines_the_float_intrinsics  # noqa: F401
from numbakern.runtime.lang.cpu.atomics import *
from numbakern.runtime.lang.cpu.byte_dot import *
from numbakern.runtime.lang.cpu.features import *
from numbakern.runtime.lang.cpu.simd import *
from numbakern.runtime.lang.cuda.collectives import *
from numbakern.runtime.lang.cuda.distributed_shared import *
from numbakern.runtime.lang.cuda.interleaving import *
from numbakern.runtime.lang.cuda.mma import *
from numbakern.runtime.lang.cuda.phases import *
from numbakern.runtime.lang.cuda.pipeline import *
from numbakern.runtime.lang.cuda.ptx import *
from numbakern.runtime.lang.cuda.wgmma import *
from numbakern.runtime.lang.grid_stride import *
from numbakern.runtime.lang.groups import *
from numbakern.runtime.lang.lookups import *
from numbakern.runtime.lang.loops import *
from numbakern.runtime.lang.operands import *
