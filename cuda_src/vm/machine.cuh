// The state that a CTA's controller, loaders and consumers share: its instruction slots, the tensor table,
// and the ring of pages for weights.
#pragma once
#include "core/ptx.cuh"
#include "sm90/bulk.cuh"
#include "sm90/pipeline.cuh"
#include "vm/isa.cuh"

namespace ck::vm {

using sm90::MBarrier;

constexpr int CONSUMERS = 32 * WARPS, SLOTS = 16, PAGE_BYTES = PAGE_ROWS * PAGE_PITCH;

struct alignas(16) Instruction {
  Header header;
  u8 body[INSTRUCTION_BYTES - sizeof(Header)];

  CK_DEVICE bool has(Flag flag) const { return header.flags & u8(flag); }

  CK_DEVICE bool has_product() const {
    const Opcode opcode = header.opcode;
    return (Opcode::norm_project_rope <= opcode && opcode <= Opcode::norm_score) ||
           opcode == Opcode::norm_gelu;
  }

  template <class Body>
  CK_DEVICE const Body& as() const {
    static_assert(sizeof(Body) <= sizeof(body));
    return *reinterpret_cast<const Body*>(body);
  }
};

struct Params {
  const Instruction* instructions;
  const u32* starts;  // where each CTA's queue starts, and where the last ends
  const Tensor* tensors;
  u32* counters;  // zeroed before the launch
  // Zeroed before the launch. It holds the idle word, each CTA's verdict, and where each got stuck.
  u32* watch;
  const Sequence* sequences;  // null, or MAX_BATCH of them
  const u32* stop;            // null, or a word that stops the program before the next iteration
  u64* times;                 // null, or each instruction's start and end time, for a single iteration
  u32 iterations;
  u32 tensor_count, scratch_offset, scratch_bytes, pages;
  u32 may_deadlock;  // whether the host reads the verdicts
};

struct Control {
  Instruction slots[SLOTS];
  MBarrier fetched[SLOTS], released[SLOTS], freed[SLOTS];
  MBarrier full[MAX_PAGES], empty[MAX_PAGES];
  Sequence sequences[MAX_BATCH];
  // The CTA's queue. These are in shared memory because attention leaves no register to spare.
  u32 first, count;
  // How many instructions have been released. It only throttles the loaders, so a stale value is harmless.
  volatile u32 releases;
  volatile int halted;
};
static_assert(sizeof(Control) <= CONTROL_BYTES);

// A CTA's nth instruction, counted over all iterations, and the slot and barrier phase that it uses.
struct QueuePosition {
  u32 n;

  CK_DEVICE u32 slot() const { return n % SLOTS; }
  CK_DEVICE u32 phase() const { return n / SLOTS % 2; }
};

// A position in the ring of pages. Each loader and each consumer keeps its own.
struct PageCursor {
  u32 page, phase;

  CK_DEVICE void advance(u32 pages) {
    if (++page == pages) page = 0, phase ^= 1;
  }
};

struct View {
  u8* data;
  i64 strides[4];
  Format format;

  CK_DEVICE u8* at(i64 i0, i64 i1, i64 i2, i64 i3) const {
    return data + (i0 * strides[0] + i1 * strides[1] + i2 * strides[2] + i3 * strides[3]);
  }
};

// A thread's view of the consumers that work together: whole warps, starting from warp 0.
struct Consumers {
  int rank, size, barrier;

  CK_DEVICE int lane() const { return rank % 32; }
  CK_DEVICE int warp() const { return rank / 32; }
  CK_DEVICE void sync() const { ptx::named_barrier(barrier, size); }
};

struct Machine {
  const Params& params;
  u8* const shared = ptx::dynamic_shared();
  Control& control = *reinterpret_cast<Control*>(shared);
  Tensor* const tensors = reinterpret_cast<Tensor*>(shared + CONTROL_BYTES);
  u8* const scratch = shared + params.scratch_offset;

  CK_DEVICE u32 total_instructions() const { return control.count * params.iterations; }
  CK_DEVICE u8* page(u32 index) const { return scratch + params.scratch_bytes + index * PAGE_BYTES; }

  CK_DEVICE View view(const LoadStoreIndex& operand) const {
    const Tensor& tensor = tensors[operand.tensor_id];
    View whole = {reinterpret_cast<u8*>(tensor.address), {}, operand.dtype};
    unrolled<4>([&](int axis) { whole.strides[axis] = tensor.strides[axis]; });
    whole.data = whole.at(operand.index0, operand.index1, operand.index2, operand.index3);
    return whole;
  }

  // A row of an operand whose last axis is contiguous.
  template <class T>
  CK_DEVICE T* row(const LoadStoreIndex& operand, i64 index = 0) const {
    return reinterpret_cast<T*>(view(operand).at(0, 0, index, 0));
  }

  template <class T>
  CK_DEVICE T* flat(const Flat& operand) const {
    const Tensor& tensor = tensors[operand.tensor_id];
    return reinterpret_cast<T*>(tensor.address + u64(operand.index3) * u32(tensor.strides[3]));
  }
};

// What an instruction's op is constructed from. The constructor runs before the controller releases the
// instruction, so it may only read memory that the program never writes. run() is called after the release.
struct Context {
  const Machine& machine;
  const Instruction& instruction;
  const Consumers& consumers;
  PageCursor& cursor;
  QueuePosition current;

  CK_DEVICE u32 iteration() const { return current.n / machine.control.count; }
  CK_DEVICE const Sequence& sequence(u32 index) const { return machine.control.sequences[index]; }
  CK_DEVICE u32 position(u32 index) const { return sequence(index).position + iteration(); }
};

}  // namespace ck::vm
