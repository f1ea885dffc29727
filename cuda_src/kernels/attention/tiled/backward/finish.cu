// The backward's last kernel: dQ = scale * (the float32 sums in the scratch), rounded to the inputs' type.
// Each CTA takes one slot of one head, and skips the rows that the pass has finished itself.
#include "kernels/attention/tiled/backward/scratch.cuh"
#include "sm80/rows.cuh"

using namespace ck;
using namespace ck::attention;
using namespace ck::sm80;

using Element = CK_ELEMENT;
constexpr int THREADS = Scratch::SLOT_ROWS / 16 * 32;

struct Params {
  Slots slots;
  RowArray dq;
  float scale;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    attention_finish(const __grid_constant__ Params params) {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const Scratch& scratch = params.slots.scratch;
  const Slot slot = Slot::of_cta(params.slots);
  const int row = threadIdx.x / 32 * 16, lane = threadIdx.x % 32;
  if (row < scratch.progress[slot.number].finished_rows) return;
  // A slot to which no work tile adds may never have been cleared.
  const bool is_cleared = slot.number < *scratch.next_to_clear;
  float scale = params.scale;
  if (is_same<Element, float16>) scale /= scratch.ds_scale(slot.sequence_index, slot.head);
  const float* piece = scratch.piece(slot.first_index + row, params.slots.dq_dim);
  for (int column = 0; column < params.dq.columns; column += 64, piece += Scratch::PIECE_FLOATS) {
    using Vector = Choose<ptx::ATOMIC_VECTOR == 4, float4, float>;
    const auto sums = tabulate<32 / ptx::ATOMIC_VECTOR>([&](int i) {
      return __ldcs(
          reinterpret_cast<const Vector*>(piece + Scratch::offset_in_pieces(i * ptx::ATOMIC_VECTOR, lane)));
    });
    Accumulator<64> dq = bit_cast<Accumulator<64>>(sums);
    if (!is_cleared) unrolled<32>([&](int i) { dq[i] = slot.first_sum(); });
    store_rows<Element>(dq, scale, params.dq, {slot.first_row + row, slot.head, slot.coordinate()},
                        slot.sequence.q_len, lane, column);
  }
}
