// The loaders are two threads that stream weights into the ring of pages by TMA: one the even rows, and one
// the odd rows. No instruction writes weights, so they wait for no counter, and keep memory busy while the
// consumers wait.
#pragma once
#include "vm/machine.cuh"
#include "vm/storage.cuh"

namespace ck::vm {

constexpr int LOADERS = 2;

// A page holds up to PAGE_ROW_BYTES of each of PAGE_ROWS rows. Successive pages go along those rows to the
// end of a slice, then down the rows, and then on to the next slice. A single thread takes several clocks for
// each instruction, so the loop over pages must stay short.
template <class Element>
class Loader {
 public:
  CK_DEVICE Loader(const Machine& machine, int parity) : machine_(machine), parity_(parity) {}

  CK_DEVICE void run() {
    for (QueuePosition current = {0}; current.n < machine_.total_instructions(); ++current.n) {
      if (!wait(control_.fetched[current.slot()], current.phase())) break;
      const Instruction& instruction = control_.slots[current.slot()];
      if (instruction.has_product() && !stream(instruction.as<Product>(), current)) break;
      // The next TMA fetch into this slot must not overtake the reads of it.
      sm90::fence_for_tma();
      control_.freed[current.slot()].arrive();
    }
    // A CTA's shared memory is freed when it exits, so all copies into it must have arrived by then.
    await_all_but(0);
  }

 private:
  static constexpr int MY_ROWS = PAGE_ROWS / LOADERS;

  const Machine& machine_;
  const int parity_;
  Control& control_ = machine_.control;
  const u32 pages_ = machine_.params.pages;
  PageCursor next_ = {0, 0}, oldest_ = {0, 0};
  u32 in_flight_ = 0;

  // Returns false if the controller has halted and the phase will never complete. Both loaders then stop at
  // the same page, so no page is left half filled.
  CK_DEVICE bool wait(const MBarrier& barrier, u32 phase) const {
    for (bool was_halted = false; !barrier.try_wait(phase); was_halted = control_.halted) {
      if (was_halted) return false;
    }
    return true;
  }

  CK_DEVICE void await_all_but(u32 pages) {
#pragma unroll 1
    for (; in_flight_ > pages; --in_flight_, oldest_.advance(pages_))
      control_.full[oldest_.page].wait(oldest_.phase);
  }

  CK_DEVICE bool stream(const Product& product, QueuePosition current) {
    const u32 shift = narrowing<Element>(storage_of(product));
    const u32 row_bytes = product.columns * sizeof(Element) >> shift, slice_bytes = SLICE_BYTES >> shift;
    const View half = machine_.view(parity_ ? product.odd.values : product.even.values);
    const u32 run = product.run, first_in_run = product.first_pair % run;
    const u32 most = min(u32(product.most_pages), pages_), early = min(u32(product.early_pages), most);
    const u8* first_row = half.at(0, product.first_pair / run, first_in_run, 0);
    const i64 stride = half.strides[2], to_next_run = half.strides[1] - (run - 1) * stride;
    // Past the last row a valid row is loaded again and ignored, which saves a branch for each copy.
    const u8* const spare_row = machine_.view(product.even.values).data;
#pragma unroll 1
    for (int row_left = row_bytes; row_left > 0; row_left -= slice_bytes, first_row += slice_bytes) {
      const u8* next_row = first_row;
      u32 pair_in_run = first_in_run;
#pragma unroll 1
      for (int left = product.count; left > 0; left -= PAGE_ROWS) {
        auto from = tabulate<MY_ROWS>([&](int i) {
          const u8* const row = LOADERS * i + parity_ < left ? next_row : spare_row;
          pair_in_run = pair_in_run + 1 == run ? 0 : pair_in_run + 1;
          next_row += pair_in_run ? stride : to_next_run;
          return row;
        });
#pragma unroll 1
        for (int bytes_left = min(row_left, int(slice_bytes)); bytes_left > 0; bytes_left -= PAGE_ROW_BYTES) {
          if (!wait(control_.empty[next_.page], next_.phase ^ 1)) return false;
          // Pages in flight are limited, because saturated memory triples the latency of counters and
          // activations.
          await_all_but((control_.releases > current.n ? most : early) - 1);
          fill_page(from, min(bytes_left, PAGE_ROW_BYTES));
        }
      }
    }
    return true;
  }

  CK_DEVICE void fill_page(Values<const u8*, MY_ROWS>& from, u32 bytes) {
    MBarrier& full = control_.full[next_.page];
    u8* const to = machine_.page(next_.page) + parity_ * PAGE_PITCH;
    full.arrive_expecting(MY_ROWS * bytes);
    unrolled<MY_ROWS>([&](int i) {
      sm90::load_bytes(to + LOADERS * i * PAGE_PITCH, from[i], bytes, full, sm90::Evict::FIRST);
      from[i] += PAGE_ROW_BYTES;
    });
    next_.advance(pages_), ++in_flight_;
  }
};

}  // namespace ck::vm
