// The instruction set. cukern/_vm/isa.py reads every declaration in this file, so it holds only integer
// constants, enums and structs of plain fields.
#pragma once
#include "core/divisor.cuh"

namespace ck::vm {

// The parameters of the machine that a program depends on.
constexpr int WARPS = 8;  // of consumers
constexpr int INSTRUCTION_BYTES = 192;
constexpr int CONTROL_BYTES = 4096;  // of shared memory, ahead of the tensor table
constexpr int MAX_PAGES = 13;
constexpr int PAGE_ROWS = 8;
constexpr int PAGE_ROW_BYTES = 2048;
constexpr int PAGE_PITCH = 2112;  // the padding puts neighbouring rows in different banks
constexpr int COPY_DEPTH = 16;    // the accesses that each thread has in flight
constexpr int SPLIT_KEYS = 16;    // splits start at multiples of this
constexpr u32 NO_COUNTER = 0xffffffff;
constexpr u32 FINISHED = 0xffffffff;  // the verdict of a CTA that has run its whole queue

// An instruction is a Header followed by the struct that is named after its opcode. BARRIER has no such
// struct, because it does nothing but the wait and the signal in its header.
enum class Opcode : u8 {
  barrier = 0x01,
  sync = 0x02,
  copy = 0x15,
  zero = 0x16,
  attention_partial = 0x70,
  attention_reduce = 0x71,
  norm_project_rope = 0x80,
  project_add = 0x81,
  norm_swiglu = 0x82,
  norm_score = 0x83,
  next_token = 0x84,
  norm_gelu = 0x85,
  norm_heads_rope = 0x86,
};

enum class Flag : u8 {
  writes_lse = 0x01,
  causal = 0x02,
  tensor_cores = 0x04,
  // Uses each Sequence's page and position. Attention takes up to kv_len keys that end there, and a
  // projection writes that row.
  at_position = 0x08,
  rotates = 0x10,
  biased = 0x40,
  same_vectors = 0x80,  // the SM's last instruction has left this product's vectors in shared memory
};

enum class Condition : u8 { equal = 0, less = 1, at_least = 2 };
enum class Level : u8 { warp = 0, block = 1, grid = 2 };
enum class Format : u8 { float32 = 0, bfloat16 = 1, float16 = 2, e5m2 = 3, e4m3 = 4, int8 = 5, int32 = 6 };
enum class Operation : u8 { load = 0, store = 1, add = 2, subtract = 3, atomic_add = 4, atomic_max = 5 };

// In iteration n of a program that repeats, the count to wait for is (n + 1) * expected_count.
struct BarrierWait {
  u32 barrier_id;
  Condition condition;
  u16 expected_count;
};

struct Header {
  Opcode opcode;
  u8 flags;
  u32 signal;  // the counter that gains 1 once the instruction's writes are visible
  BarrierWait wait;
};

struct Tensor {
  u64 address;
  i64 strides[4];  // in bytes
};

// An operand: the view of a tensor that starts at an index. A view with fewer than four axes uses the last.
struct LoadStoreIndex {
  u8 tensor_id, gpu_id;
  Format dtype;
  Operation operation;
  u16 index0, index1;
  u32 index2, index3;
};

// At grid level the CTA first adds 1 to the counter that it waits for.
struct Sync {
  Level level;
};

// How a copy is tiled. A warp takes one tile of the last two axes, with 1 << lane_shift lanes in each row.
// Each lane makes COPY_DEPTH accesses: along the row if `is_wide`, and otherwise down the column.
struct Tiles {
  u64 first, step, count;  // the CTA takes WARPS tiles from `first`, then from first + step, and so on
  i64 rows, columns;
  WideDivisor across, down, axis1;
  u8 lane_shift, is_wide;
  u8 vector_size;  // the elements in a column; if several, they are contiguous, and aligned in the
                   // destination
};

struct Copy {
  LoadStoreIndex dst, src;
  Tiles tiles;
};

struct Zero {
  LoadStoreIndex dst;
  Tiles tiles;
};

// Attention of one tile of a KV head's packed rows. The keys from first_key to stop_key are cut into `splits`
// equal parts, and it takes part number `split`.
struct AttentionPartial {
  LoadStoreIndex out, lse, q, k, v;
  WideDivisor group;
  u32 sequence, slot;  // the index along the first axis of the inputs, and that of the results
  u32 kv_head, first_row, first_column;
  u32 q_len, kv_len, size, v_size;
  u32 first_key, stop_key, split, splits;
  float scale;
};

// One merge produces four columns of one row. Partial p of a sequence is at index p * sequences + sequence.
struct AttentionReduce {
  LoadStoreIndex out, lse, outs, lses;
  u32 first_merge, stop_merge;
  u32 partials, sequences, q_len, heads, parts, size;
  u8 lane_shift;
};

// What follows is private to the engine that decodes a language model.

constexpr int MAX_BATCH = 8;
constexpr int MAX_NORMED_HEAD = 256;
constexpr int SCALE_GROUP = 128;  // the columns of int4 weights that share a scale
// A product goes through its vectors in slices, which fit the registers. Shared memory holds a panel of them.
constexpr int SLICE_BYTES = 4096;
constexpr int LEAST_PANEL_BYTES = 32768;  // over the whole batch
// Where a product's scratch holds the warps' partial sums, and the panel. The scales of int4 follow that.
constexpr int SUMS_OFFSET = 512;
constexpr int PANEL_OFFSET = 18944;

enum class Storage : u8 { plain = 0, int8 = 1, int4 = 2, e4m3 = 3 };
enum class Norm : u8 { none = 0, rms = 1, layer = 2 };

// One row of the batch, as a launch finds it. The position advances with each iteration.
struct Sequence {
  u64 seed;
  u32 position;
  u32 page, slot;  // its index in the KV cache, and in the table of tokens that have been seen
  float temperature, repetition_penalty;
};

// An operand that is contiguous, in half the room of a LoadStoreIndex.
struct Flat {
  u8 tensor_id;
  Format dtype;
  Operation operation;
  u32 index3;
};

// Every other row of a matrix. All three are (runs, pairs, columns).
struct Rows {
  LoadStoreIndex values, scales, bias;
};

// The products of `count` rows of weights, which the loaders stream, with each sequence's row of x. The rows
// come in pairs: pair p is at [p / run, p % run] of `even` and `odd`.
struct Product {
  Rows even, odd;
  Flat x, gain, shift;  // x is float32 if it is normalised, and only a layer norm has a shift
  float eps;
  u32 first_pair, run, columns;
  u16 count;
  Storage storage;
  Norm norm;
  u8 batch_shift, panel_slices;
  u8 early_pages, most_pages;  // in flight, before the instruction is released and after
};

// A pair is the two rows that rope rotates together, one from each half of a head. A run is one head.
struct NormProjectRope {
  Product product;
  LoadStoreIndex out;
  Flat rotations;
};

struct ProjectAdd {
  Product product;
  LoadStoreIndex residual;
};

// A pair is a row of the gate projection and the same row of the up projection.
struct NormSwiglu {
  Product product;
  LoadStoreIndex out;
};

struct NormGelu {
  Product product;
  LoadStoreIndex out;
  u8 is_tanh;
};

// Stores each sequence's best token, as a 64-bit sort key, at `column` of its row of the candidates.
struct NormScore {
  Product product;
  Flat candidates, seen;
  u32 column, columns, vocab;
};

// RMS norm and rope of WARPS heads from `first` on, which counts through the heads of all sequences.
struct NormHeadsRope {
  Flat x, gain, rotations;
  LoadStoreIndex out;
  u32 first, count, heads, size;
  float eps;
};

// Appends each sequence's best candidate to its tokens, marks it as seen, and writes its embedding to x. Sets
// `stop` if one ends its text. `positions` is 0 if the model has no position embedding.
struct NextToken {
  LoadStoreIndex tokens, embedding, position_embedding, x, seen;
  Flat candidates, is_end, stop;
  u32 count, columns, positions;
  u8 batch_shift;
};

}  // namespace ck::vm
