// The instructions of a language model's decoding step. The residual stream is float32; other activations are
// Element.
#pragma once
#include "blocks/sampling.cuh"
#include "core/math.cuh"
#include "vm/matvec.cuh"

namespace ck::vm {

// A sort key whose maximum is the argmax: the highest score wins, NaN beats all, and ties go to the first
// token. No token has the key 0.
CK_DEVICE u64 key_of(float score, u32 token) { return u64(ordered(score)) << 32 | ~token; }

CK_DEVICE u64 best_of(const Team& team, u64 key) {
  return team.reduce(key, 0, [](u64 a, u64 b) { return max(a, b); });
}

// Where a column of a sequence's head goes: to its row of the KV cache, or else to its row of the batch.
CK_DEVICE u8* head_column(const Context& context, const LoadStoreIndex& out, u32 sequence, u32 head,
                          u32 column) {
  const bool is_cached = context.instruction.has(Flag::at_position);
  return context.machine.view(out).at(is_cached ? context.sequence(sequence).page : sequence,
                                      is_cached ? context.position(sequence) : 0, head, column);
}

// Stores two values, one from each half of a head, after a rotation by a cosine and a sine.
template <class Element>
CK_DEVICE void store_rotated(Element* out, u32 half, float low, float high, float2 rotation) {
  out[0] = narrow<Element>(low * rotation.x - high * rotation.y);
  out[half] = narrow<Element>(high * rotation.x + low * rotation.y);
}

// All instructions with a Product. They share one op, so that the instruction cache holds one Matvec.
template <class Element>
class ProductOp {
 public:
  CK_DEVICE explicit ProductOp(const Context& context) : context_(context) {
    const u32 sequence = team_.sequence, pair = matvec_.pair;
    if (opcode_ == Opcode::norm_project_rope) {
      const NormProjectRope& body = as<NormProjectRope>();
      const u32 half = product_.run, column = pair % half;
      out_ = head_column(context, body.out, sequence, pair / half, column);
      if (context.instruction.has(Flag::rotates))
        terms_ = machine_.flat<float2>(body.rotations)[u64(context.position(sequence)) * half + column];
    } else if (opcode_ == Opcode::project_add) {
      out_ = machine_.row<float2>(as<ProjectAdd>().residual, sequence) + pair;
    } else if (opcode_ == Opcode::norm_swiglu) {
      out_ = machine_.row<Element>(as<NormSwiglu>().out, sequence) + pair;
    } else if (opcode_ == Opcode::norm_gelu) {
      out_ = machine_.row<Element>(as<NormGelu>().out, sequence) + 2 * pair;
    }
  }

  CK_DEVICE void run() {
    if (opcode_ == Opcode::project_add && matvec_.has_even) terms_ = *static_cast<float2*>(out_);
    if (opcode_ == Opcode::norm_score) load_seen();
    const Values<float, 2> y = matvec_.multiply();
    if (opcode_ == Opcode::norm_score) return store_best(y);
    if (!matvec_.has_even) return;
    Element* const out = static_cast<Element*>(out_);
    if (opcode_ == Opcode::project_add) {
      *static_cast<float2*>(out_) = make_float2(terms_.x + y[0], terms_.y + y[1]);
    } else if (opcode_ == Opcode::norm_project_rope) {
      store_rotated(out, product_.run, y[0], y[1], terms_);
    } else if (opcode_ == Opcode::norm_swiglu) {
      *out = narrow<Element>(y[0] * Math<Element>::sigmoid(y[0]) * y[1]);
    } else {
      unrolled<2>([&](int i) {
        out[i] = narrow<Element>(as<NormGelu>().is_tanh ? Math<Element>::gelu_tanh(y[i])
                                                        : y[i] * Math<Element>::normal_cdf(y[i]));
      });
    }
  }

 private:
  const Context& context_;
  const Machine& machine_ = context_.machine;
  const Opcode opcode_ = context_.instruction.header.opcode;
  const Product& product_ = as<Product>();
  const Team team_ = {context_, CK_IS_BATCHED ? product_.batch_shift : 0u};
  Matvec<Element> matvec_ = {team_, product_};
  void* out_ = nullptr;
  // What the thread's two results need is loaded ahead of the product: the rotation, or the old residual.
  float2 terms_ = make_float2(1, 0);
  Values<u32, 2> seen_ = {};

  template <class Body>
  CK_DEVICE const Body& as() const {
    return context_.instruction.as<Body>();
  }

  CK_DEVICE void load_seen() {
    const NormScore& body = as<NormScore>();
    const Sequence& sequence = context_.sequence(team_.sequence);
    if (sequence.repetition_penalty == 1) return;
    const u8* const seen = machine_.flat<u8>(body.seen) + u64(sequence.slot) * body.vocab + 2 * matvec_.pair;
    if (matvec_.has_even) seen_[0] = seen[0];
    if (matvec_.has_odd) seen_[1] = seen[1];
  }

  CK_DEVICE void store_best(const Values<float, 2>& logits) const {
    const NormScore& body = as<NormScore>();
    const Sequence& sequence = context_.sequence(team_.sequence);
    const u32 position = context_.position(team_.sequence);
    const auto key = [&](int i) {
      const u32 token = 2 * matvec_.pair + i;
      const float logit = seen_[i] ? penalise(logits[i], sequence.repetition_penalty) : logits[i];
      return key_of(sampling_score(logit, sequence.temperature, sequence.seed, position, token), token);
    };
    const u64 best = best_of(team_, max(matvec_.has_even ? key(0) : 0, matvec_.has_odd ? key(1) : 0));
    if (team_.rank == 0)
      machine_.flat<u64>(body.candidates)[team_.sequence * body.columns + body.column] = best;
  }
};

// Each warp takes a head. A lane takes pairs of columns that rotate together.
template <class Element>
struct NormHeadsRopeOp {
  static constexpr int PAIRS = MAX_NORMED_HEAD / 64;

  const Context& context;
  const NormHeadsRope& body = context.instruction.as<NormHeadsRope>();
  const bool exists = context.consumers.warp() < body.count;
  const u32 index = body.first + (exists ? context.consumers.warp() : 0), sequence = index / body.heads;
  const u32 half = body.size / 2, lane = context.consumers.lane();
  const Element* const x = context.machine.flat<Element>(body.x) + index * body.size;
  Element* const out =
      reinterpret_cast<Element*>(head_column(context, body.out, sequence, index % body.heads, lane));
  const Values<Values<Element, PAIRS>, 2> gains = halves(context.machine.flat<Element>(body.gain));
  const Values<float2, PAIRS> rotations =
      my_part(context.machine.flat<float2>(body.rotations) + u64(context.position(sequence)) * half);

  CK_DEVICE void run() const {
    const auto values = halves(x);
    float squares = 0;
    unrolled<2 * PAIRS>([&](int i) { squares += widen(values[i % 2][i / 2]) * widen(values[i % 2][i / 2]); });
    const float scale = rsqrt(lanes_sum<32>(squares) / body.size + body.eps);
    unrolled<PAIRS>([&](int i) {
      const auto normed = [&](int side) { return widen(values[side][i]) * scale * widen(gains[side][i]); };
      if (exists && lane + 32 * i < half)
        store_rotated(out + 32 * i, half, normed(0), normed(1), rotations[i]);
    });
  }

  template <class T>
  CK_DEVICE Values<T, PAIRS> my_part(const T* from) const {
    return tabulate<PAIRS>([&](int i) {
      T value = {};
      if (lane + 32 * i < half) value = from[lane + 32 * i];
      return value;
    });
  }

  CK_DEVICE Values<Values<Element, PAIRS>, 2> halves(const Element* head) const {
    return tabulate<2>([&](int side) { return my_part(head + side * half); });
  }
};

template <class Element>
struct NextTokenOp {
  const Context& context;

  CK_DEVICE void run() const {
    const NextToken& body = context.instruction.as<NextToken>();
    const Machine& machine = context.machine;
    const Team team = {context, CK_IS_BATCHED ? body.batch_shift : 0u};
    const u64* const candidates = machine.flat<u64>(body.candidates) + team.sequence * body.count;
    u64 key = 0;
    // The loads of a round are in flight together.
    constexpr int ROUND = 16;
#pragma unroll 1
    for (u32 first = team.rank; first < body.count; first += ROUND * team.size) {
      const auto keys =
          tabulate<ROUND>([&](int i) { return candidates[min(first + i * team.size, body.count - 1)]; });
      unrolled<ROUND>([&](int i) { key = max(key, keys[i]); });
    }
    const u32 token = ~u32(best_of(team, key));

    const bool is_end = machine.flat<int8>(body.is_end)[token];
    embed(body, team, token);
    if (team.rank != 0) return;
    machine.row<int>(body.tokens, team.sequence)[context.iteration()] = token;
    machine.row<u8>(body.seen, context.sequence(team.sequence).slot)[token] = 1;
    if (is_end) *machine.flat<int>(body.stop) = 1;
  }

  CK_DEVICE void embed(const NextToken& body, const Team& team, u32 token) const {
    constexpr int N = PER_CHUNK<Element>;
    const Machine& machine = context.machine;
    const Element* const embedding = machine.row<Element>(body.embedding, token);
    // A token past the model's last position is never fed.
    const u32 position = context.position(team.sequence) + 1;
    const Element* const added =
        position < body.positions ? machine.row<Element>(body.position_embedding, position) : nullptr;
    float* const x = machine.row<float>(body.x, team.sequence);
    // A warp has several rounds to go, and each would otherwise wait for memory.
    for (u32 i = team.rank * N; i < body.columns; i += team.size * N) ptx::prefetch_l2(embedding + i);
    for (u32 i = team.rank * N; i < body.columns; i += team.size * N) {
      Chunk terms = {};
      if (added) terms = load_chunk(added + i);
      const auto values = unpack<Element, float>(load_chunk(embedding + i));
      unrolled<N / 4>([&](int part) {
        store_chunk(x + i + 4 * part, pack<float>(tabulate<4>([&](int c) {
                      return values[4 * part + c] + widen(terms.get<Element>(4 * part + c));
                    })));
      });
    }
  }
};

}  // namespace ck::vm
