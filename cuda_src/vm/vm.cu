// The megakernel VM: a persistent kernel with one CTA on each SM, which interprets its own queue of
// instructions once for each iteration. Instructions on different SMs are ordered by counters in global
// memory. See Spector et al., "Look Ma, No Bubbles! Designing a Low-Latency Megakernel for Llama-1B" (2025).
//
// The CTA is warp-specialised. For each instruction:
//
//     controller  fetches it, waits until its counter meets the condition, and releases it
//     loaders     stream its weights into a ring of pages, without waiting for the release
//     consumers   decode it, wait for the release, run it, and add 1 to the counter that it signals
//
// CK_ELEMENT is the type of a model's 16-bit or 32-bit weights, and of attention on the tensor cores.
// CK_HEAD_SIZE is the largest head size of that attention, or 0 if there is none.
// CK_IS_BATCHED and CK_IS_QUANTIZED are 0 if no product needs that code, whose branches would delay each one.
// CK_COPIES is 0 for a decoding step with no COPY, which runs faster without that code.
#include "blocks/attention_partial_fma.cuh"
#include "blocks/attention_partial_mma.cuh"
#include "sm80/cp_async.cuh"
#include "vm/attention.cuh"
#include "vm/controller.cuh"
#include "vm/decoder.cuh"
#include "vm/loader.cuh"
#include "vm/memory.cuh"

using namespace ck;
using namespace ck::vm;

using Element = CK_ELEMENT;
using GeneralWarp = attention::FmaWarp<float>;
using FastWarp = Choose<CK_HEAD_SIZE == 0, GeneralWarp, attention::MmaWarp<Element, CK_HEAD_SIZE, 16>>;
constexpr int THREADS = CONSUMERS + sm90::WARPGROUP_THREADS, CONSUMER_BARRIER = 1;
constexpr int FREEING_CONSUMERS = sm90::RELEASING_LANES > 1 ? CONSUMERS : 1;

// BARRIER and SYNC need no code here: the controller does the waiting, and the consumers synchronise after
// every instruction.
struct WaitOp {
  const Context& context;

  CK_DEVICE void run() const {}
};

// Calls use(op) with the instruction's op.
template <class Use>
CK_DEVICE bool dispatch(const Context& context, Use use) {
  switch (context.instruction.header.opcode) {
    case Opcode::copy:
      if constexpr (CK_COPIES) return use(CopyOp{context});
      return use(WaitOp{context});
    case Opcode::zero:
      return use(ZeroOp{context});
    case Opcode::attention_partial:
      if (CK_HEAD_SIZE && context.instruction.has(Flag::tensor_cores))
        return use(AttentionPartialOp<FastWarp>{context});
      return use(AttentionPartialOp<GeneralWarp>{context});
    case Opcode::attention_reduce:
      return use(AttentionReduceOp{context});
    case Opcode::norm_project_rope:
    case Opcode::project_add:
    case Opcode::norm_swiglu:
    case Opcode::norm_gelu:
    case Opcode::norm_score:
      return use(ProductOp<Element>{context});
    case Opcode::norm_heads_rope:
      return use(NormHeadsRopeOp<Element>{context});
    case Opcode::next_token:
      return use(NextTokenOp<Element>{context});
    default:
      return use(WaitOp{context});
  }
}

CK_DEVICE void consume(const Machine& machine) {
  const Params& params = machine.params;
  Control& control = machine.control;
  const Consumers consumers = {int(threadIdx.x), CONSUMERS, CONSUMER_BARRIER};
  PageCursor cursor = {0, 0};
  for (QueuePosition current = {0}; current.n < machine.total_instructions(); ++current.n) {
    const auto stamp = [&](int which) {
      if (params.times && consumers.rank == 0)
        params.times[2 * u64(control.first + current.n) + which] = ptx::nanoseconds();
    };
    control.fetched[current.slot()].wait(current.phase());
    const Instruction& instruction = control.slots[current.slot()];
    const bool has_run = dispatch({machine, instruction, consumers, cursor, current}, [&](auto&& op) {
      control.released[current.slot()].wait(current.phase());
      if (control.halted) return false;
      stamp(0);
      op.run();
      return true;
    });
    if (!has_run) return ptx::cp_async_wait<0>();
    // After this barrier all consumers' writes precede the signal, and the slot and the scratch are free.
    consumers.sync();
    if (FREEING_CONSUMERS > 1) control.freed[current.slot()].arrive(consumers.rank != 0);
    if (consumers.rank != 0) continue;
    stamp(1);
    if (instruction.header.signal != NO_COUNTER)
      ptx::release_add(params.counters + instruction.header.signal, 1);
    // The next TMA fetch into this slot must not overtake the reads of it.
    sm90::fence_for_tma();
    control.freed[current.slot()].arrive();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) megakernel(const __grid_constant__ Params params) {
  const Machine machine = {params};
  Control& control = machine.control;
  if (const u32 i = threadIdx.x; i < SLOTS) {
    control.fetched[i].init(1), control.released[i].init(1);
    control.freed[i].init(FREEING_CONSUMERS + LOADERS);
    if (i < MAX_PAGES) control.full[i].init(LOADERS), control.empty[i].init(WARPS * sm90::RELEASING_LANES);
    if (i < MAX_BATCH && params.sequences) control.sequences[i] = params.sequences[i];
    if (i == 0) {
      control.first = params.starts[blockIdx.x],
      control.count = params.starts[blockIdx.x + 1] - control.first;
      control.releases = 0, control.halted = false;
    }
    sm90::fence_barrier_init();
  }
  for (u32 i = threadIdx.x; i < params.tensor_count; i += THREADS) machine.tensors[i] = params.tensors[i];
  __syncthreads();

  const int warp = warp_uniform(threadIdx.x / 32);
  if (warp < WARPS) {
    sm90::grow_registers<224>();
    consume(machine);
  } else {
    sm90::shrink_registers<56>();
    if (warp < WARPS + LOADERS && sm90::elect_one()) Loader<Element>(machine, warp - WARPS).run();
    if (warp == WARPS + LOADERS && sm90::elect_one()) Controller(machine).run();
  }
}
