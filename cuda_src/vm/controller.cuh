// One thread that prefetches a block's instructions, and releases each to the consumers once its wait is
// over.
#pragma once
#include "core/flags.cuh"
#include "vm/machine.cuh"

namespace ck::vm {

class Controller {
 public:
  CK_DEVICE explicit Controller(const Machine& machine) : machine_(machine) {}

  CK_DEVICE void run() {
    const u32 verdict = release_all();
    // A block's shared memory ends with it, so nothing may still be on its way there.
    for (Turn late = turn_; late.n < fetches_.n; ++late.n) control_.fetched[late.slot()].wait(late.phase());
    drain();
    control_.halted = true;
    control_.released[turn_.slot()].arrive();
    if (verdict != FINISHED) return;
    ptx::release_add(idle_word(), 1);
    __threadfence();  // whoever sees this verdict must also see that the block woke
    atomicExch(verdicts() + blockIdx.x, FINISHED);
  }

 private:
  static constexpr u32 AHEAD = SLOTS / 2, PATIENCE = 512;
  // The idle word counts the idle blocks below this bit, and above it how often one has woken.
  static constexpr u32 WAKING = 1 << 12;

  const Machine& machine_;
  const Params& params_ = machine_.params;
  Control& control_ = machine_.control;
  Turn turn_ = {0}, fetches_ = {0};
  u32 next_to_fetch_ = 0;

  CK_DEVICE u32* idle_word() const { return params_.watch; }
  CK_DEVICE u32* verdicts() const { return params_.watch + 1; }

  CK_DEVICE bool is_stopped() const { return params_.stop && ptx::acquire_count(params_.stop); }

  // Returns FINISHED, or 0 if the program is stuck.
  CK_DEVICE u32 release_all() {
    for (u32 lap = 0; lap < params_.laps; ++lap) {
      for (u32 i = 0; i < control_.count; ++i, ++turn_.n) {
        prefetch();
        if (i == 0 && is_stopped()) return FINISHED;
        control_.fetched[turn_.slot()].wait(turn_.phase());
        if (!pass(control_.slots[turn_.slot()], lap)) {
          if (is_stopped()) return FINISHED;
          if (!params_.may_deadlock) __trap();  // a fault of ours, which nothing would report
          verdicts()[gridDim.x + blockIdx.x] = control_.first + i;
          return 0;
        }
        control_.released[turn_.slot()].arrive();
        control_.releases = turn_.n + 1;
      }
    }
    return FINISHED;
  }

  CK_DEVICE void prefetch() {
    for (; fetches_.n < min(turn_.n + AHEAD, machine_.turns()); ++fetches_.n) {
      const u32 slot = fetches_.slot();
      control_.freed[slot].wait(fetches_.phase() ^ 1);
      control_.fetched[slot].arrive_expecting(sizeof(Instruction));
      sm90::load_bytes(control_.slots + slot, params_.instructions + control_.first + next_to_fetch_,
                       sizeof(Instruction), control_.fetched[slot], sm90::Evict::NORMAL);
      if (++next_to_fetch_ == control_.count) next_to_fetch_ = 0;
    }
  }

  // Returns once all that was released has finished and signalled.
  CK_DEVICE void drain() const {
    const Turn last = {turn_.n - 1};
    if (turn_.n) control_.freed[last.slot()].wait(last.phase());
  }

  CK_DEVICE bool pass(const Instruction& instruction, u32 lap) const {
    const BarrierWait wait = instruction.header.wait;
    if (wait.barrier_id == NO_COUNTER) return true;
    u32* const counter = params_.counters + wait.barrier_id;
    const u32 expected = wait.expected_count * (lap + 1);
    const auto holds = [&] {
      const u32 count = ptx::acquire_count(counter);
      if (wait.condition == Condition::at_least) return count >= expected;
      return wait.condition == Condition::less ? count < expected : count == expected;
    };
    // Only "at least" stays true as a counter rises, so only it may be tested ahead of the block's own
    // signals.
    const bool arrives = instruction.header.opcode == Opcode::sync;
    if (arrives || wait.condition != Condition::at_least) drain();
    if (arrives) ptx::release_add(counter, 1);
#pragma unroll 1
    for (u32 i = 0; i < PATIENCE; ++i) {
      if (holds()) return true;
    }
    return wait_idly(holds);
  }

  // Gives up exactly when no block can go on, so a long wait for a busy block needs no time limit.
  //
  // An idle block signals nothing. A block that sees all of them idle, and then its own wait unmet, puts that
  // idle word down as its verdict. The word changes when any block wakes, so if all verdicts agree and it
  // still stands, none will.
  template <class Holds>
  CK_DEVICE bool wait_idly(Holds holds) const {
    drain();
    ptx::release_add(idle_word(), 1);
    while (true) {
      const u32 word = ptx::acquire_count(idle_word());
      if (holds()) {
        ptx::release_add(idle_word(), WAKING - 1);
        return true;
      }
      if (word % WAKING != gridDim.x) continue;
      atomicExch(verdicts() + blockIdx.x, word);
      if (all_agree(word)) return false;
    }
  }

  CK_DEVICE bool all_agree(u32 word) const {
#pragma unroll 1
    for (u32 block = 0; block < gridDim.x; ++block) {
      const u32 verdict = ptx::acquire_count(verdicts() + block);
      if (verdict != word && verdict != FINISHED) return false;
    }
    return ptx::acquire_count(idle_word()) == word;  // a block may have woken and finished meanwhile
  }
};

}  // namespace ck::vm
