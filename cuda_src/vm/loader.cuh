// One warp that streams weights into the ring of pages. It heeds no counter, since no instruction writes
// weights, and so it keeps memory busy while the consumers wait.
#pragma once
#include "vm/machine.cuh"

namespace ck::vm {

// A page holds PAGE_ROWS rows by PAGE_ROW_BYTES. Pages go along those rows, and then on to the next ones.
template <class Element>
class Loader {
 public:
  CK_DEVICE Loader(const Machine& machine, int lane) : machine_(machine), lane_(lane) {}

  CK_DEVICE void run() {
    for (Turn turn = {0}; turn.n < machine_.turns(); ++turn.n) {
      if (!wait(control_.fetched[turn.slot()], turn.phase())) break;
      const Instruction& instruction = control_.slots[turn.slot()];
      const Opcode opcode = instruction.header.opcode;
      const bool has_weights = Opcode::norm_project_rope <= opcode && opcode <= Opcode::norm_score;
      if (has_weights && !stream(instruction.as<Rows>())) break;
      sm90::finish_reads_for_tma();
      control_.freed[turn.slot()].arrive(lane_ == 0);
    }
    // A block's shared memory ends with it, so nothing may still be on its way there.
    for (u32 i = 0; i < machine_.params.pages_in_flight; ++i) await_oldest();
  }

 private:
  const Machine& machine_;
  const int lane_;
  Control& control_ = machine_.control;
  const u32 pages_ = machine_.params.pages;
  // The oldest starts in the lap before the first, which counts as landed.
  PageCursor next_ = {0, 0}, oldest_ = {pages_ - machine_.params.pages_in_flight, 1};

  // False if the controller has halted.
  CK_DEVICE bool wait(const MBarrier& barrier, u32 phase) const {
    while (__any_sync(ALL_LANES, !barrier.try_wait(phase))) {
      if (__any_sync(ALL_LANES, control_.halted)) return false;
    }
    return true;
  }

  CK_DEVICE void await_oldest() {
    control_.full[oldest_.page].wait(oldest_.phase);
    oldest_.advance(pages_);
  }

  CK_DEVICE bool stream(const Rows& rows) {
    const View half = machine_.view(lane_ % 2 ? rows.odd : rows.even);
    const u32 count = rows.count, row_bytes = rows.columns * sizeof(Element);
    for (u32 first = 0; first < count; first += PAGE_ROWS) {
      const u32 height = min(count - first, u32(PAGE_ROWS)), pair = rows.first_pair + (first + lane_) / 2;
      const u8* const row = half.at(0, pair / rows.run, pair % rows.run, 0);
      for (u32 offset = 0; offset < row_bytes; offset += PAGE_ROW_BYTES) {
        if (!wait(control_.empty[next_.page], next_.phase ^ 1)) return false;
        // More in flight than memory needs would only queue up ahead of the activations.
        await_oldest();
        const u32 bytes = min(row_bytes - offset, u32(PAGE_ROW_BYTES));
        MBarrier& full = control_.full[next_.page];
        __syncwarp();  // every lane has seen the phases that the arrival may end
        if (lane_ == 0) full.arrive_expecting(height * bytes);
        __syncwarp();
        u8* const to = machine_.page(next_.page) + lane_ * PAGE_PITCH;
        if (lane_ < height) sm90::load_bytes(to, row + offset, bytes, full, sm90::Evict::FIRST);
        next_.advance(pages_);
      }
    }
    return true;
  }
};

}  // namespace ck::vm
