"""The command behind each table of docs/performance.md.

What a command prints to stdout becomes the page's region of the same name. To add a table, add its entry here, and
put `<!-- benchmark NAME -->` and `<!-- end -->` on two lines of the page.
"""

from typing import NamedTuple

FA3, DEEP_GEMM, TRANSFORMERS, NCCL = "fa3_fwd_interface", "deep_gemm", "transformers", "nccl"
FA3_JAX = "flash_attn3_jax"
# The wheels that are not named like their modules.
WHEELS = {FA3: "fa3-fwd", FA3_JAX: "flash-attn3-jax jax[cuda13]", DEEP_GEMM: "sgl-deep-gemm==0.1.3", NCCL: "nccl4py"}
FIGURES = ["data_parallel.svg"]  # what commands draw into docs/, or into the folder of --out


class Benchmark(NamedTuple):
    command: str  # any command line, such as "mpirun -n 2 python -m ..."; the word "python" means this interpreter
    needs: tuple[str, ...] = ()  # the modules of its peers


def module(arguments: str, *needs: str, target: str = "") -> Benchmark:
    """`target` is an older GPU whose kernels are to be run."""
    return Benchmark(f"env CUKERN_TARGET={target} " * bool(target) + f"python -m benchmarks.{arguments}", needs)


def with_torch(arguments: str, *needs: str, target: str = "") -> Benchmark:
    return module(arguments, "torch", *needs, target=target)


BENCHMARKS = {
    "attention": with_torch("attention", FA3),
    "attention_off_grid": with_torch("attention --off-grid", FA3),
    "attention_backward": with_torch("attention_backward"),
    "attention_backward_off_grid": with_torch("attention_backward --off-grid"),
    "attention_backward_fa3": with_torch("attention_backward_fa3", FA3_JAX),
    "attention_packed": with_torch("attention_packed", FA3),
    "attention_packed_equal": with_torch("attention_packed --equal"),
    "attention_masks": with_torch("attention_masks"),
    "attention_functions": with_torch("attention_functions"),
    "attention_functions_off_grid": with_torch("attention_functions --off-grid"),
    "attention_t5": with_torch("attention_functions --t5"),
    "attention_block_mask": with_torch("attention_functions --block-mask"),
    "attention_dropout": with_torch("attention_dropout"),
    "attention_serving": with_torch("attention_serving", FA3),
    "attention_serving_off_grid": with_torch("attention_serving --off-grid", FA3),
    "attention_int8": with_torch("attention_int8", FA3),
    "attention_int8_off_grid": with_torch("attention_int8 --off-grid", FA3),
    "attention_sm80": with_torch("attention_mma", target="sm_80"),
    "attention_sm86": with_torch("attention_mma", target="sm_86"),
    "attention_float32": with_torch("attention_mma --float32"),
    "attention_float32_off_grid": with_torch("attention_mma --float32 --off-grid"),
    "attention_float32_sm80": with_torch("attention_mma --float32", target="sm_80"),
    "attention_float32_sm86": with_torch("attention_mma --float32", target="sm_86"),
    "attention_few_queries": with_torch("attention_few_queries"),
    "decode": with_torch("decode", FA3),
    "decode_off_grid": with_torch("decode --off-grid", FA3),
    "decode_quantized": with_torch("decode_quantized"),
    "decode_quantized_off_grid": with_torch("decode_quantized --off-grid"),
    "append_kv": with_torch("decode_quantized --append"),
    "gemm": with_torch("gemm"),
    "gemm_off_grid": with_torch("gemm --off-grid"),
    "gemm_mid_size": with_torch("gemm --mid-size"),
    "gemm_bias_sm80": with_torch("gemm --bias", target="sm_80"),
    "gemm_fp8": with_torch("gemm_fp8", DEEP_GEMM),
    "gemm_fp8_off_grid": with_torch("gemm_fp8 --off-grid", DEEP_GEMM),
    "gemm_fp8_layers": module("precision --only layers"),
    "quantized_weights": with_torch("quantized_weights"),
    "quantized_weights_many_rows": with_torch("quantized_weights --many-rows"),
    "quantized_weights_off_grid": with_torch("quantized_weights --off-grid"),
    "quantize": module("precision --only kernels"),
    "experts": with_torch("experts"),
    "experts_layers": with_torch("experts --layers"),
    "experts_compiled": with_torch("experts --compile"),
    "experts_off_grid": with_torch("experts --off-grid"),
    "sustained": with_torch("sustained", FA3),
    "collectives": Benchmark("mpirun -n 2 python -m benchmarks.collectives --mpi --mebibytes", ("torch", NCCL)),
    "data_parallel": Benchmark(
        "mpirun -n 2 python -m benchmarks.data_parallel --trace docs/data_parallel.svg", ("torch", NCCL)
    ),
    "reduce_scatter": module("reduce_scatter"),
    "operators": with_torch("operators"),
    "operators_narrow": with_torch("operators narrow"),
    "operators_float32": with_torch("operators float32"),
    "operators_others": with_torch("operators others"),
    "operators_more": with_torch("more_operators"),
    "sorting": with_torch("sorting"),
    "sorting_off_grid": with_torch("sorting others"),
    "bincount": with_torch("sorting bincount"),
    "optimizers": with_torch("operators optimizers"),
    "fusion": with_torch("fusion"),
    "fusion_off_grid": with_torch("fusion others"),
    "training": with_torch("training"),
    "training_memory": with_torch("training --memory"),
    "training_llama": with_torch("llama_step", TRANSFORMERS),
    "generation": module("generation --only steps"),
    "generation_requests": module("generation --only requests"),
    "generation_fixed": module("generation --only fixed"),
    "sampling": with_torch("sampling"),
    "vm_contexts": module("megakernel --only contexts"),
    "vm_memory": module("megakernel --only memory"),
    "vm_latencies": module("megakernel --only latencies"),
    "host": with_torch("host"),
    "host_others": with_torch("host --others"),
    "notebook_step": with_torch("notebook_step"),
    "transformers_forward": with_torch("transformers_forward", TRANSFORMERS),
    "overheads": module("overheads"),
}
