// A consumer warpgroup, which runs the main loop and the epilogue for 64 rows of each tile.
//
// A multiplier, Direct (multiply.cuh) or Promoted (promotion.cuh), does one K tile. It has these members:
//
//   Partial              The accumulator of its wgmmas.
//   multiply(...)        Does a K tile, and calls release() once a stage is free. A multiplier that keeps
//                        totals of its own hands those of the previous work tile to store(part, total).
//   finish(...)          Completes a work tile.
//   flush(store)         Hands over the totals of the last work tile.
//   OUTLASTS_K_TILE      Whether its wgmmas are still running when `multiply` returns. The stage that is free
//                        is then the previous one.
//   PEELS_FIRST, UNROLL  How the main loop is compiled.
//
// The tensor cores are idle only while the epilogue copies the finished accumulator to registers of its own.
// The rest of the epilogue is cut into STEPS steps, each of which runs during the wgmmas of one K tile of the
// next work tile. An epilogue is a class with these members:
//
//   prepare(tile)        Runs during the tile's last wgmma, and may start loads. Returns a function that
//                        takes the accumulator, and says whether the steps still have to run.
//   fetch(step)          Starts the loads of a step, before the wait for the next K tile.
//   run(step, fetched)   Does the rest of the step.
//   MAY_OUTLAST_LOOP     Whether a work tile can have fewer K tiles than the epilogue has steps. If it has
//                        more, the steps are then spread over them (see StepPace).
//   IS_GATED             Whether a tile of B has the same rows of two matrices. See swiglu.cuh.
#pragma once
#include "kernels/gemm/cluster_sum.cuh"
#include "kernels/gemm/multiply.cuh"

namespace ck::gemm {

// Says in which iterations of the main loop the steps of an epilogue run. A step with much arithmetic or
// traffic takes longer than the wgmmas of a K tile. So such steps are spread over the loop, and the two
// warpgroups take theirs in turns, so that one keeps the tensor cores busy meanwhile.
template <class Epilogue>
class StepPace {
  static constexpr int STEPS = Epilogue::STEPS;
  // With longer pauses, what a step has prefetched could leave L2 before it is used.
  static constexpr int MOST_ITERATIONS_PER_STEP = 8;

 public:
  CK_DEVICE StepPace(int iterations, int warpgroup)
      : span(min(iterations, MOST_ITERATIONS_PER_STEP * STEPS)), remainder((span - 1) >> warpgroup) {}

  // Call it once for each iteration. Returns the step that is due, or a number past the last step.
  CK_DEVICE int step_at(int iteration) {
    if constexpr (!Epilogue::MAY_OUTLAST_LOOP) return iteration;
    // This spaces the steps evenly over `span` iterations, as Bresenham's line algorithm does.
    remainder += STEPS;
    if (remainder < span) return STEPS;
    remainder -= span;
    return next++;
  }

 private:
  const int span;
  int remainder, next = 0;
};

// AnyWork is a parameter only so that the code for groups is not compiled for a plain WorkTile.
template <class Multiplier, class Epilogue, class AnyWork = Work>
class Consumer {
 public:
  // `warp` counts from the first consumer warp.
  CK_DEVICE Consumer(const Params& params, Shared& shared, int warp, int lane)
      : params(params),
        shared(shared),
        warp(warp),
        lane(lane),
        multiplier(params, shared, warp, lane),
        epilogue(params, shared, warp, lane) {}

  CK_DEVICE void run() {
    if constexpr (is_same<AnyWork, GroupedWorkTile>) {
      follow_producer();
    } else if constexpr (Config::CLUSTER_SPLITS_K) {
      main_loop(params.schedule.k_tiles);
    } else if (params.streaming.has_idle_consumer && warp >= 4) {
      return params.schedule.for_each([&](u32 index) { skip(params.schedule.k_tiles_of(index)); });
    } else {
      params.schedule.for_each([&](u32 index) { main_loop(params.schedule.k_tiles_of(index)); });
    }
    if (is_epilogue_pending) {
      multiplier.flush(store_totals());
      const auto fetched = tabulate<Epilogue::STEPS>([&](int step) { return epilogue.fetch(step); });
#pragma unroll(is_same<Fetched, Nothing> ? 1 : Epilogue::STEPS)
      for (int step = 0; step < Epilogue::STEPS; ++step) epilogue.run(step, fetched[step]);
    }
    wait_for_stores_to_read();  // Shared memory is freed when the CTA exits, so TMA must be done with it.
  }

 private:
  using Fetched = typename Epilogue::Fetched;
  using Position = Cursor<Config::STAGES>;

  const Params& params;
  Shared& shared;
  const int warp, lane;
  Position next;
  Multiplier multiplier;
  Epilogue epilogue;
  bool is_epilogue_pending = false;  // for the previous work tile

  // With groups, only the producer knows the schedule.
  CK_DEVICE void follow_producer() {
    for (;;) {
      shared.pipeline.wait(next);
      const AnyWork& work = shared.work_tiles[next.stage()];
      const int k_tiles = warp_uniform(work.k_tiles);
      if (k_tiles == 0) return;
      const int first_row = work.m + warp / 4 * 64;
      const bool is_idle = Config::GROUPING == Grouping::along_m && warp_uniform(first_row >= work.end_m);
      is_idle ? skip(k_tiles) : main_loop(k_tiles);
    }
  }

  // A warpgroup with no rows leaves the tensor cores to the other one.
  CK_DEVICE void skip(int k_tiles) {
#pragma unroll 1
    for (int i = 0; i < k_tiles; ++i) {
      shared.pipeline.wait(next);
      __syncwarp();  // The barrier must not move on to its next phase before every lane has seen this one.
      release(next++, true);
    }
  }

  CK_DEVICE void main_loop(int k_tiles) {
    typename Multiplier::Partial acc;
    Position previous;
    int iterations = Epilogue::MAY_OUTLAST_LOOP ? max(k_tiles, Epilogue::STEPS) : k_tiles;
    StepPace<Epilogue> pace(iterations, warp / 4);
    const auto iterate = [&](int i, bool is_first) {
      const int step = pace.step_at(i);
      const bool has_step = is_epilogue_pending && step < Epilogue::STEPS;
      Fetched fetched = {};
      if (has_step) fetched = epilogue.fetch(step);
      if (!Epilogue::MAY_OUTLAST_LOOP || i < k_tiles) {
        shared.pipeline.wait(next);
        // The last K tile's stage is kept for now, because it holds the work tile.
        multiplier.multiply(acc, next.stage(), is_first, store_totals(), [&] {
          Multiplier::OUTLASTS_K_TILE ? release(previous, i > 0) : release(next, i < k_tiles - 1);
        });
        previous = next++;
      }
      if (has_step) epilogue.run(step, fetched);
    };
    // With a small tile, this loop takes only the K tiles that have a step of the epilogue.
    if (Config::IS_SMALL) iterations = is_epilogue_pending ? Epilogue::STEPS : 0;
    if (Multiplier::PEELS_FIRST) iterate(0, true);
#pragma unroll(Multiplier::UNROLL)
    for (int i = Multiplier::PEELS_FIRST; i < iterations; ++i) iterate(i, !Multiplier::PEELS_FIRST && i <= 0);
    if constexpr (Config::IS_SMALL) lean_loop(acc, previous, iterations, k_tiles);

    const auto take = epilogue.prepare(shared.work_tiles[previous.stage()]);
    const int rows = params.m - shared.work_tiles[previous.stage()].m;
    multiplier.finish(acc, previous.stage());
    __syncwarp();  // Every lane must have read the work tile before the producer may overwrite it.
    release(previous, true);
    if constexpr (Config::CLUSTER_SPLITS_K) {
      if (!ClusterSum::add(shared, acc, warp, lane, 16 * warp < rows)) return;
    }
    is_epilogue_pending = take(acc);
  }

  // The K tiles from `first` on, with no epilogue to run and no branch on the majors.
  template <class Partial>
  CK_DEVICE void lean_loop(Partial& acc, Position& previous, int first, int k_tiles) {
    multiplier.with_majors([&](auto issue) {
#pragma unroll 1
      for (int i = first; i < k_tiles; ++i) {
        const auto descriptors = multiplier.descriptors_of(next.stage());
        shared.pipeline.wait(next);
        issue(acc, descriptors, i == 0);
        wgmma_wait_group<1>();  // The previous K tile's wgmmas have finished reading their stage.
        release(previous, i > 0);
        previous = next++;
      }
    });
  }

  CK_DEVICE auto store_totals() {
    return [this](int part, auto& total) {
      if constexpr (!is_same<Multiplier, Direct>) {
        if (is_epilogue_pending) epilogue.store(part, total);
      }
    };
  }

  // Each producer of a cluster multicasts into both CTAs' stages, so it must hear from the consumers of both.
  CK_DEVICE void release(Position at, bool is_due) {
    if constexpr (Config::CLUSTER_SPLITS_K) return shared.pipeline.release(at, lane, is_due);
    shared.pipeline.release_to_all(at, cluster_size(), lane, is_due);
  }
};

}  // namespace ck::gemm
