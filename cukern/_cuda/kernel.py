"""Declaring and launching kernels."""

import ctypes
import itertools
import struct
import tempfile
import threading
from collections import namedtuple
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, cast

from cukern._base import call_log
from cukern._cuda import compiler, declarations, libraries, params, plan_builder, runtime, sources, support, tensor_map
from cukern._cuda.layout import ceil_div
from cukern._cuda.libraries import checked

MAX_BLOCKS = 2**31 - 1
MAX_CLUSTER = 8  # more would need a kernel to opt in
HOPPER_SHARED_BYTES = 227 * 1024  # all there is, for a block that has its SM to itself


class Variant(Protocol):
    """A NamedTuple of compile-time choices. The field `v_dim` reaches the source as the macro CK_V_DIM."""

    def _asdict(self) -> dict[str, Any]: ...


class Grid(NamedTuple):
    """How a kernel is launched. With no blocks it is not."""

    blocks: int
    threads: int
    cluster: int = 1
    shared_bytes: int | None = None  # dynamic shared memory, if less than the kernel declares
    # Programmatic dependent launch: it may start before the kernel ahead has finished, and must call ptx::pdl_wait.
    pdl: bool = False
    # All CTAs run at once, and so may wait for each other. The driver refuses more than fit.
    cooperative: bool = False

    @classmethod
    def covering(cls, count: int, threads: int, *, pdl: bool = False) -> "Grid":
        """Enough CTAs of `threads` threads to have `count` threads in all."""
        return cls(ceil_div(count, threads), threads, pdl=pdl)

    def with_pdl_if_small(self) -> "Grid":
        """Turns PDL on for a small grid. The kernel must call pdl_if_small_grid, of core/pdl.cuh."""
        return self._replace(pdl=self.blocks <= _small_grid_ctas())


@cache
def _small_grid_ctas() -> int:
    return cast(int, declarations.read_all("core/pdl.cuh")["SMALL_GRID_CTAS"])


def hopper_only(variant: Variant, arch: int) -> bool:
    return arch == 90


class Kernel:
    """An `extern "C"` entry point whose one argument is a struct named Params, and all variants of it.

    Keywords such as `element=FLOAT_NAMES` list the values of each choice, and declare every combination. A kernel
    that has only some combinations lists its `variants`. An `open_ended` kernel has too many to list, so its own tests
    compile a sample. `functor` writes the header `sources.FUNCTOR` for a variant. `runs_on` says whether a variant is
    used on an architecture, such as 86 for sm_86.
    """

    declared: ClassVar[list["Kernel"]] = []

    def __init__(
        self,
        name: str,
        source: str,
        variants: Iterable[Variant] = (),
        *,
        dynamic_shared_bytes: int = 0,
        open_ended: bool = False,
        functor: Callable[[Any], str] | None = None,
        runs_on: Callable[[Any, int], bool] = lambda variant, arch: True,
        **choices: Iterable[int | str],
    ) -> None:
        self.name, self.source, self._functor, self._runs_on = name, source, functor, runs_on
        variants = variants or map(_variant_type(*choices)._make, itertools.product(*choices.values()))
        self.variants: tuple[Any, ...] = tuple(dict.fromkeys(variants))
        self.dynamic_shared_bytes, self._open_ended = dynamic_shared_bytes, open_ended
        self._loaded: dict[tuple[Variant, runtime.Gpu], _Loaded] = {}
        self._loading = threading.Lock()
        Kernel.declared.append(self)

    @cached_property
    def params(self) -> "params.Struct":
        """The first variant's Params. Use it to read the length of an array that is the same in all variants."""
        return params.struct(self.source, macros=macros(self.variants[0]))

    def variants_for(self, arch: str) -> list[Any]:
        return [variant for variant in self.variants if self._runs_on(variant, compiler.arch_number(arch))]

    def build(self, variant: Variant, arch: str) -> compiler.Cubin:
        if variant not in self.variants and not self._open_ended:
            raise LookupError(f"{self.name} does not declare {variant}, so no test has compiled it")
        return compiler.build(self.files(variant), macros(variant), arch)

    def is_cached(self, variant: Variant, arch: str) -> bool:
        return compiler.is_cached(self.files(variant), macros(variant), arch)

    def files(self, variant: Variant) -> dict[str, str]:
        """The text of the source, first, and of all its headers."""
        generated = {sources.FUNCTOR: self._functor(variant)} if self._functor else {}
        return sources.read_with_headers(self.source) | generated

    def launch(self, grid: Grid, variant: Any = (), /, **fields: Any) -> None:
        """Runs the kernel on the current GPU and stream, or adds that to the plan that is being made.

        `variant` is a tuple with the value of each choice, or the value of the only choice.
        `fields` are those of its Params, in the forms that `params.Struct.pack` takes.
        """
        if grid.blocks == 0:
            return
        if grid.blocks > MAX_BLOCKS:
            raise ValueError(f"{self.name} cannot run with {grid.blocks} blocks")
        variant = self.variants[0]._make(variant if isinstance(variant, tuple) else [variant])
        gpu = runtime.current_gpu()
        loaded = self.load(variant, gpu)
        shared_bytes = self.dynamic_shared_bytes if grid.shared_bytes is None else grid.shared_bytes
        grid = grid._replace(shared_bytes=shared_bytes, pdl=grid.pdl and gpu.capability >= (9, 0))
        packed, start = loaded.params.pack(fields), _starter(loaded.function, grid)
        if builder := plan_builder.current():
            builder.emit(f"{builder.constant(start)}(stream, {_patching(builder, packed)})")
        else:
            data = bytearray(packed.data)
            for offset, description in packed.tensor_maps:
                data[offset : offset + 128] = tensor_map.encode(*description)
            start(runtime.current_stream(), bytes(data))
        if call := call_log.current_call():
            cubin, path = loaded.cubin, sources.ROOT / self.source
            sizes = *grid[:3], shared_bytes + cubin.static_shared_bytes, cubin.registers, cubin.spilled_bytes
            functor = self._functor(variant) if self._functor else ""
            call.launches.append(call_log.Launch(self.name, _choices(variant), path, *sizes, functor))

    def largest_cluster(self, variant: Variant, gpu: runtime.Gpu, *, threads: int, shared_bytes: int) -> int:
        """The most such CTAs that can form a cluster. On a MIG slice that may be less than on the whole GPU."""
        if not gpu.has_clusters:
            return 1
        config = _launch_config(MAX_CLUSTER, threads, 1, shared_bytes, False, False, 0)
        size = checked(libraries.driver().cuOccupancyMaxPotentialClusterSize(self.load(variant, gpu).function, config))
        return min(max(int(size), 1), MAX_CLUSTER)

    def resident_ctas(self, variant: Variant, gpu: runtime.Gpu, *, threads: int, shared_bytes: int) -> int:
        """How many such CTAs fit one SM."""
        ask = libraries.driver().cuOccupancyMaxActiveBlocksPerMultiprocessor
        return int(checked(ask(self.load(variant, gpu).function, threads, shared_bytes)))

    def load(self, variant: Variant, gpu: runtime.Gpu) -> "_Loaded":
        """Compiles and loads a variant, as its first launch would. `gpu` must be current."""
        if loaded := self._loaded.get((variant, gpu)):
            return loaded
        support.check(gpu)
        with self._loading:
            if (variant, gpu) not in self._loaded:
                cubin = self.build(variant, gpu.build_arch)
                # RawModule takes a cubin only as a file, and the cache may be unwritable.
                with tempfile.TemporaryDirectory(prefix="cukern-") as folder:
                    path = Path(folder, f"{self.name}.{'ptx' if gpu.runs_ptx else 'cubin'}")
                    path.write_bytes(cubin.image)
                    raw = libraries.cupy().RawModule(path=str(path)).get_function(self.name)
                    room = gpu.shared_bytes - cubin.static_shared_bytes
                    raw.max_dynamic_shared_size_bytes = min(self.dynamic_shared_bytes, room)
                    function = libraries.driver().CUfunction(raw.kernel.ptr)
                self._loaded[variant, gpu] = _Loaded(
                    cubin, raw, function, params.struct(self.source, macros=macros(variant))
                )
            return self._loaded[variant, gpu]


@dataclass(frozen=True)
class _Loaded:
    cubin: compiler.Cubin
    owner: Any  # the RawKernel, which keeps the module loaded
    function: Any
    params: params.Struct


@cache  # making a class is slow, and many kernels have the same choices
def _variant_type(*names: str) -> Any:
    return namedtuple("Variant", names)


def _starter(function: Any, grid: Grid) -> Callable[[int, bytes], None]:
    """A function that launches a kernel on a stream, with its packed Params."""
    launch_kernel, on_default_stream = libraries.driver().cuLaunchKernelEx, _launch_config(*grid, runtime.LEGACY_STREAM)
    pointer_to, address_of = ctypes.c_char_p, ctypes.addressof

    def start(stream: int, data: bytes) -> None:
        arguments = pointer_to(data)  # the driver takes an array of pointers; this is an array of one
        config = _launch_config(*grid, stream) if stream else on_default_stream
        if (status := launch_kernel(config, function, address_of(arguments), 0))[0]:
            checked(status)

    return start


def _patching(builder: plan_builder.Builder, packed: params.Packed) -> str:
    """Source that packs Params in one call: the bytes that never change, and between them the fields that do."""
    fields = [(offset, "Q", builder.address(address).source) for offset, address in packed.pointers]
    fields += [(offset, code, value.source) for offset, code, value in packed.late]
    for offset, (address, *layout) in packed.tensor_maps:
        at = builder.constant(tensor_map.Movable(*layout).at)  # type: ignore[arg-type]
        fields.append((offset, "128s", f"{at}({builder.address(address).source})"))
    codes, arguments, end = "<", [], 0
    for offset, code, source in [*sorted(fields), (len(packed.data), "", "")]:
        if offset > end:
            codes += f"{offset - end}s"
            arguments.append(builder.constant(packed.data[end:offset]))
        codes, end = codes + code, offset + struct.calcsize(f"<{code}")
        arguments.append(source)
    return f"{builder.constant(struct.Struct(codes).pack)}({', '.join(arguments)})"


def _choices(variant: Variant) -> dict[str, Any]:
    """The fields worth showing: those that are not at their default."""
    defaults = getattr(variant, "_field_defaults", {})
    return {name: value for name, value in _plain(variant).items() if defaults.get(name) != getattr(variant, name)}


def macros(variant: Variant) -> dict[str, int | str]:
    fields = _plain(variant) | getattr(getattr(variant, "program", None), "choices", {})
    return {f"CK_{name.upper()}": int(x) if isinstance(x, bool) else x for name, x in fields.items()}


def _plain(variant: Variant) -> dict[str, Any]:
    """The fields, with a tuple of names as a list in C++.

    A field named `program` reaches only the functor, except that it may have further `choices`.
    """
    fields = {name: value for name, value in variant._asdict().items() if name != "program"}
    return {name: ",".join(value) if isinstance(value, tuple) else value for name, value in fields.items()}


@lru_cache(maxsize=1024)
def _launch_config(
    blocks: int, threads: int, cluster: int, shared_bytes: int, pdl: bool, cooperative: bool, stream: int
) -> Any:
    """The driver launches, not RawKernel, which could not choose the cluster size without a recompile."""
    driver = libraries.driver()
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, stream
    attributes = []

    def add(name: str) -> Any:
        attributes.append(attribute := driver.CUlaunchAttribute())
        attribute.id = getattr(driver.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        return attribute.value

    if cluster > 1:
        size = add("CLUSTER_DIMENSION").clusterDim
        size.x, size.y, size.z = cluster, 1, 1
    if pdl:
        add("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
    if cooperative:
        add("COOPERATIVE").cooperative = 1
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config
