"""The instruction set that kernels are compiled for.

NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose a narrower one than the processor has.
"""

from dataclasses import dataclass

from numba.core.registry import cpu_target


@dataclass(frozen=True)
class InstructionSet:
    name: str
    features: tuple[str, ...]
    lanes: int
    """32-bit lanes in a register."""
    tile_rows: int
    """Rows of accumulators that the registers hold."""
    pair_product: str | None
    """The instruction that multiplies 16-bit pairs into 32-bit lanes."""
    byte_shuffle: str | None = None
    """The one that looks up bytes in a table of 16."""


_SHUFFLE_512 = "avx512.pshuf.b.512"
_SETS = (
    InstructionSet(
        "AVX-512 VNNI", ("avx512vnni", "avx512bw"), 16, 12, "avx512.vpdpwssd.512", _SHUFFLE_512
    ),
    InstructionSet("AVX-512", ("avx512bw",), 16, 12, "avx512.pmaddw.d.512", _SHUFFLE_512),
    InstructionSet("AVX2", ("avx2",), 8, 2, "avx2.pmadd.wd", "avx2.pshuf.b"),
    InstructionSet("SSE2", ("sse2",), 4, 1, "sse2.pmadd.wd"),
    InstructionSet("portable vectors", (), 4, 2, None),
)

TARGET: tuple[str, str, str] = cpu_target.target_context.codegen().magic_tuple()
"""The triple, the processor's name and its features."""
_present = {feature[1:] for feature in TARGET[2].split(",") if feature.startswith("+")}
ISA = next(candidate for candidate in _SETS if _present.issuperset(candidate.features))
CONVERTS_FLOAT16 = not _present.isdisjoint({"f16c", "neon"})

_CROSSING_PERIODS = {("znver5", "AVX-512 VNNI"): 3, ("znver3", "AVX2"): 2}
CROSSING_PERIOD = _CROSSING_PERIODS.get((TARGET[1], ISA.name), 0)
"""Two words in this many go through Winograd's identity, where it has been measured to pay."""
BYPASS_CACHES = TARGET[1] == "znver5"
"""Whether non-temporal prefetches are known to stream weights faster."""
