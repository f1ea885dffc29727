// Draws a token for each row of logits x, with no sort. A CTA, or a cluster of them, takes a row.
//
// Each of top-k, top-p and min-p keeps the tokens with x >= some cut. By the Gumbel-max trick, the kept token
// with the best score (blocks/sampling.cuh) is a draw from the softmax of the kept logits.
//
// 1. A first pass finds the largest logit. That settles a greedy draw, and gives min-p's cut.
// 2. Top-k: the k-th largest of the threads' own maxima is at most the k-th largest logit, and few tokens
//    reach it. They go to a list with one token for each thread, on which the later steps run. If they do not
//    fit, bisection finds the cut, and the later steps are passes over the row.
// 3. The best score at or above the cuts wins.
// 4. Top-p is applied by rejection, as in FlashInfer (Ye et al., 2025). If the tokens above the winner hold p
//    of the mass, then it is not kept, and nor is any below it, so step 3 is repeated above it. The noise
//    stays the same, and the first winner that is kept has the best score of all that are. That takes about
//    1 + ln(1 / p) rounds.
//
// Masses are summed as integers, so a row's token does not depend on how many CTAs share it.
#include "blocks/sampling.cuh"
#include "core/index_array.cuh"
#include "kernels/generate/tokens.cuh"

using namespace ck;

constexpr int MAX_THREADS = 512, MAX_CLUSTER = 8;
constexpr float LARGEST_FLOAT = 0x1.fffffep127f, LOG2_E = 1.44269504f;

struct Limits {
  double temperature, top_k, top_p, min_p, repetition_penalty;  // a top_k of 0 sets no limit
};

struct Params {
  i64* tokens;
  const u8* logits;
  i64 row_stride, stride;  // in bytes
  u32 width;
  int cluster;
  const Limits* stored_limits;  // if null, `limits` holds
  Limits limits;
  IndexArray seeds;  // if left out, `seed` holds
  u64 seed;
  IndexArray positions;  // if left out, a row's index is its position
  u8* seen;              // (slot_count, width), or null
  i64 seen_stride, slot_count;
  IndexArray slots;
  bool centred;  // Scores are those of x - max(x), so that a large offset does not round the noise away.
};

using Row = RowShare<CK_ELEMENT, CK_VECTORS>;

CK_DEVICE float next_above(float x) { return from_ordered(ordered(x) + 1); }

struct Scored {
  u32 score;  // by `ordered`
  u32 token;
  float logit;
};

// Of equal scores the first token wins.
CK_DEVICE Scored better(Scored a, Scored b) {
  return a.score > b.score || (a.score == b.score && a.token < b.token) ? a : b;
}

CK_DEVICE Scored best_of(Team& team, Scored own) {
  return team.reduce(own, [](Scored a, Scored b) { return better(a, b); });
}

// Steps 3 and 4, for a row whose largest logit is finite. It lives in shared memory, to spare registers.
struct Sampler {
  Limits limits;
  u64 seed;
  u32 position;
  // `prepare` sets the rest.
  Scored likeliest;
  float temperature, inverse_temperature;
  float offset;     // subtracted from a logit before it is scored
  float min_p_cut;  // the least logit that min-p keeps
  float unit_mass;  // 1 in fixed point, such that a whole row's mass is below 2^63

  CK_DEVICE void prepare(Candidate first, u32 width, bool centred) {
    temperature = limits.temperature;
    inverse_temperature = fminf(1 / temperature, LARGEST_FLOAT / LOG2_E / 2);
    offset = centred ? first.logit : 0;
    likeliest = scored(first.logit, first.token);
    unit_mass = float(1ull << (31 + __clz(width)));
    const double cut = first.logit + limits.temperature * logf(limits.min_p);
    min_p_cut = fmaxf(float(cut), -LARGEST_FLOAT);
    if (min_p_cut < cut) min_p_cut = next_above(min_p_cut);
    // The likeliest token always covers a top_p this small, which would otherwise take the most rounds.
    if (limits.top_p * width <= 1) min_p_cut = first.logit;
  }

  CK_DEVICE Scored scored(float logit, u32 token) const {
    return {ordered(sampling_score(logit - offset, temperature, seed, position, token)), token, logit};
  }

  // A token with at most this logit can reach `score` only if the top 31 of its random bits are below the
  // result. Its noise must make up the shortfall, and noise <= -ln(u) for its uniform number u. The margins
  // cover the rounding of the scores and of this bound.
  CK_DEVICE u32 winning_bits(float logit, float score) const {
    const float base = (logit - offset) * fminf(inverse_temperature, 1);
    const float margin = 0x1p-20f * fabsf(score) + 0x1p-20f * fabsf(base) + 0x1p-126f;
    const float needed = (score - base - margin) * fmaxf(inverse_temperature, 1);
    if (needed > MAX_GUMBEL_NOISE) return 0;
    return u32(fminf(ptx::exp2_approx(31.01f - LOG2_E * needed), 0x1p31f)) + 1;
  }

  // The best token at or above `floor`. Most tokens are ruled out by their bits, with no logarithm.
  template <class Tokens>
  CK_DEVICE Scored best_from(float floor, const Tokens& tokens, Team& team) const {
    Scored best = likeliest;  // which is always kept
    float to_beat = from_ordered(best.score);
    tokens.template each<2>(floor, [&]<int N>(const Values<float, N>& x, float largest, u32 first) {
      u32 contenders = 0;
      if (const u32 limit = largest < floor ? 0 : winning_bits(largest, to_beat)) {
        unrolled<N>([&](int i) {
          contenders |= u32(x[i] >= floor && u32(sampling_bits(seed, position, first + i) >> 33) < limit)
                        << i;
        });
      }
      if (!__any_sync(ALL_LANES, contenders)) return;
      for (; contenders; contenders &= contenders - 1) {
        float logit = 0;  // Indexing x by the bit's number would move x to local memory.
        unrolled<N>([&](int i) { logit = contenders >> (N - 1 - i) & 1 ? x[N - 1 - i] : logit; });
        best = better(best, scored(logit, first + __ffs(contenders) - 1));
      }
      to_beat = from_ordered(__reduce_max_sync(ALL_LANES, best.score));
    });
    return best_of(team, best);
  }

  // The sums of exp((x - max(x)) / temperature) over x >= floor and over x > pivot, in fixed point.
  template <class Tokens>
  CK_DEVICE Values<u64, 2> masses(float floor, float pivot, const Tokens& tokens, Team& team) const {
    const float scale = LOG2_E * inverse_temperature;
    Values<u64, 2> sums = {};
    tokens.template each<2>(floor, [&]<int N>(const Values<float, N>& x, float, u32) {
      float all = 0, above = 0;
      unrolled<N>([&](int i) {
        const float weight = ptx::exp2_approx((x[i] - likeliest.logit) * scale);
        if (x[i] >= floor) all += weight;
        if (x[i] > pivot) above += weight;
      });
      sums[0] += u64(all * unit_mass), sums[1] += u64(above * unit_mass);
    });
    return team.sum(sums);
  }

  // Top-p comes before min-p, so its total is that of all the tokens that top-k keeps.
  template <class Tokens>
  CK_DEVICE u32 draw(float top_k_cut, const Tokens& tokens, Team& team) const {
    float floor = fmaxf(min_p_cut, top_k_cut);
    for (u64 total = 0;;) {
      const Scored winner = best_from(floor, tokens, team);
      if (limits.top_p >= 1 || winner.logit >= likeliest.logit) return winner.token;
      const auto sums = masses(total ? winner.logit : top_k_cut, winner.logit, tokens, team);
      total = total ? total : sums[0];
      if (double(sums[1]) < limits.top_p * double(total)) return winner.token;
      floor = next_above(winner.logit);
    }
  }
};

struct Shared {
  u8 scratch[Team::SCRATCH_BYTES];
  float maxima[MAX_THREADS];
  Candidate list[MAX_THREADS];
  u32 listed;  // how many tokens asked for a place in this CTA's list
  u8* seen;    // the row's line, or null
  Sampler sampler;

  CK_DEVICE const Shared& of(u32 cta, const Team& team) const {
    return team.shape.blocks > 1 ? *ptx::map_shared_rank(this, cta) : *this;
  }
};
static_assert(sizeof(Shared) <= 7 * 1024 + 128, "cukern/_ops/sampling.py sets aside this much");

// The first token with the largest logit. This also sets `row.ceiling`, and publishes it in `shared.maxima`.
CK_DEVICE Candidate find_likeliest(Row& row, Team& team, Shared& shared) {
  Scored best = {ordered(-infinity()), 0, -infinity()};
  row.each<4>(-infinity(), [&](const auto&, float largest, u32 first) {
    if (const u32 key = ordered(largest); key > best.score) best = {key, first, largest};
  });
  shared.maxima[threadIdx.x] = row.ceiling = best.logit;
  best = best_of(team, best);
  const auto x = row.penalised(row.load(best.token));
  u32 offset = 0;
  unrolled<Row::RUN>(
      [&](int i) { offset = ordered(x[Row::RUN - 1 - i]) == best.score ? Row::RUN - 1 - i : offset; });
  return {best.logit, best.token + offset};
}

// Given one value in each thread of the CTA, a finite cut that keeps the k largest and their ties.
CK_DEVICE float cut_among_threads(float x, u32 k) {
  const u32 key = ordered(x);
  u32 cut = 0;
  for (u32 bit = 1u << 31; bit; bit >>= 1) {
    const u32 count = __syncthreads_count(key >= (cut | bit));
    if (count >= k) cut |= bit;
    if (count == k) break;
  }
  return from_ordered(max(cut, ordered(-LARGEST_FLOAT)));
}

// A finite lower bound of top-k's cut. Threads of one index pool their maxima, so that the bound is the same
// for any size of cluster.
CK_DEVICE float below_top_k(u32 k, const Team& team, Shared& shared) {
  if (k > blockDim.x) return -LARGEST_FLOAT;
  float largest = -infinity();
  unrolled<MAX_CLUSTER>([&](int cta) {
    if (cta < team.shape.blocks) largest = fmaxf(largest, shared.of(cta, team).maxima[threadIdx.x]);
  });
  return cut_among_threads(largest, k);
}

// Hands the tokens at or above `floor` to the threads of every CTA, one each. False if they do not fit.
CK_DEVICE bool shortlist(const Row& row, float floor, const Team& team, Shared& shared, Candidate& own) {
  bool is_full = false;
  row.each<4>(floor, [&](const auto& x, float, u32 first) {
    unrolled<Row::RUN>([&](int i) {
      if (x[i] < floor || is_full) return;
      const u32 at = atomicAdd(&shared.listed, 1u);
      is_full = at >= blockDim.x;
      if (!is_full) shared.list[at] = {x[i], first + i};
    });
  });
  // Each CTA's list is complete before any CTA reads it.
  if (team.shape.blocks > 1) {
    ptx::cluster_barrier<true>();
  } else {
    __syncthreads();
  }
  const auto counts = tabulate<MAX_CLUSTER>(
      [&](int cta) { return cta < team.shape.blocks ? shared.of(cta, team).listed : 0; });
  u32 total = 0, owner = 0, at = 0;
  unrolled<MAX_CLUSTER>([&](int cta) {
    if (threadIdx.x >= total) owner = cta, at = threadIdx.x - total;
    total += counts[cta];
  });
  if (total > blockDim.x) return false;
  own = {-infinity(), 0};
  if (threadIdx.x < total) own = shared.of(owner, team).list[at];
  return true;
}

// Top-k's cut, which lies from `low` to `high`. Each pass halves the floats between them, and then moves the
// new end to the nearest logit, so 16-bit logits need at most about 16 passes.
CK_DEVICE float bisect_top_k(const Row& row, u32 k, float low, float high, Team& team) {
  struct Split {
    u32 count;           // of logits at or above the pivot
    float above, below;  // the least of those, and the largest of the others
  };
  while (low < high) {
    const float pivot = from_ordered(ordered(high) - (ordered(high) - ordered(low)) / 2);
    Split split = {0, high, low};
    row.each<4>(low, [&](const auto& x, float, u32) {
      unrolled<Row::RUN>([&](int i) {
        if (x[i] >= pivot) {
          ++split.count, split.above = fminf(split.above, x[i]);
        } else {
          split.below = fmaxf(split.below, x[i]);
        }
      });
    });
    split = team.reduce(split, [](Split a, Split b) {
      return Split{a.count + b.count, fminf(a.above, b.above), fmaxf(a.below, b.below)};
    });
    if (split.count == k) return pivot;
    if (split.count > k) {
      low = split.above;
    } else {
      high = split.below;
    }
  }
  return low;
}

// Every thread of the team returns the token.
CK_DEVICE u32 choose(Row& row, bool centred, Team& team, Shared& shared) {
  const Candidate likeliest = find_likeliest(row, team, shared);
  Sampler& sampler = shared.sampler;
  if (!(float(sampler.limits.temperature) > 0 && fabsf(likeliest.logit) < infinity())) return likeliest.token;
  if (threadIdx.x == 0) sampler.prepare(likeliest, row.width, centred);
  __syncthreads();

  float cut = -LARGEST_FLOAT;
  if (sampler.limits.top_k >= 1 && sampler.limits.top_k < row.width) {
    const u32 k = sampler.limits.top_k;
    cut = below_top_k(k, team, shared);
    if (Candidate own; shortlist(row, cut, team, shared, own)) {
      // The barrier in `shortlist` has ended all reads of the team's scratch memory.
      Team cta({team.shape.lanes, 1}, shared.scratch);
      return sampler.draw(cut_among_threads(own.logit, k), own, cta);
    }
    cut = bisect_top_k(row, k, cut, sampler.likeliest.logit, team);
  }
  return sampler.draw(cut, row, team);
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 2) sample(const __grid_constant__ Params params) {
  Shared& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared());
  Team team({int(blockDim.x), params.cluster}, shared.scratch);
  const auto row_index = [&] { return blockIdx.x >> (31 - __clz(params.cluster)); };
  ptx::pdl_wait();

  const Limits limits = params.stored_limits ? *params.stored_limits : params.limits;
  const i64 slot = params.seen ? params.slots[row_index()] : -1;
  u8* const seen = 0 <= slot && slot < params.slot_count ? params.seen + slot * params.seen_stride : nullptr;
  if (threadIdx.x == 0) {  // The first pass ends in a barrier, before any of these is read.
    shared.sampler.seed = params.seeds.data ? params.seeds[row_index()] : params.seed;
    shared.sampler.position = params.positions.data ? params.positions[row_index()] : row_index();
    shared.sampler.limits = limits, shared.listed = 0, shared.seen = seen;
  }
  const float penalty = limits.repetition_penalty;
  Row row = {params.logits + row_index() * params.row_stride,
             params.stride,
             params.width,
             penalty != 1 ? seen : nullptr,
             penalty,
             u32(team.rank),
             u32(team.size)};
  const u32 token = choose(row, params.centred, team, shared);

  // All reads of `seen` must end before the token is marked, and all of a CTA's list before that CTA exits.
  __syncthreads();
  team.leave();
  if (team.rank == 0) {
    params.tokens[row_index()] = token;
    if (shared.seen) shared.seen[token] = 1;
  }
}
