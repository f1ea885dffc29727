// What the portable kernels share: a call's inputs, the terms of a score, and the order of work tiles.
#pragma once
#include "blocks/attention_scores.cuh"
#include "blocks/attention_sequences.cuh"
#include "kernels/attention/portable/gemm.cuh"

namespace ck::attention {

struct Problem {
  View q, k, v, mask, bias;
  Sequences sequences;
  Window<i64> window;
  i64 group, qk_dim, v_dim;
  ScorePolicy<double> scores;
  Pages pages;
  ProgramInputs program;
};

struct Score {
  Real value;       // -inf if masked
  Real argument;    // what the score function got
  Real slope;       // of the value by the argument
  Real derivative;  // of the argument by q . k
};

// One query head of one sequence.
struct Head {
  const Problem& problem;
  const Sequence<i64>& sequence;
  i64 sequence_index, index;

  CK_DEVICE Position at(i64 row, i64 key) const {
    return {problem.program, int(sequence_index), int(index), int(row), int(key)};
  }

  // A weight, or its gradient, after dropout.
  CK_DEVICE Real after_dropout(i64 row, i64 key, Real x) const {
    if constexpr (!DROPS) return x;
    const Dropout& dropout = problem.program.dropout;
    return dropout.keeps(sequence_index, index, row, key) ? x * Real(dropout.scale) : 0;
  }

  CK_DEVICE Range<i64> keys_seen(i64 first_row, i64 rows) const {
    const i64 last_row = min(first_row + rows, sequence.q_len) - 1;
    return {problem.window.keys(first_row, sequence.q_len, sequence.kv_len).begin,
            problem.window.keys(last_row, sequence.q_len, sequence.kv_len).end};
  }

  CK_DEVICE Range<i64> rows_seeing(i64 first_key, i64 keys) const {
    const i64 last_key = min(first_key + keys, sequence.kv_len) - 1;
    if (last_key < first_key) return {0, 0};
    return {problem.window.rows(first_key, sequence.q_len, sequence.kv_len).begin,
            problem.window.rows(last_key, sequence.q_len, sequence.kv_len).end};
  }

  // rows() takes an array that is laid out like q, and keys() one that is laid out like k.
  CK_DEVICE Tokens rows(const View& x, Range<i64> range) const {
    return {x, x.at(sequence.batch, index, sequence.q_start + range.begin, 0), range.end - range.begin};
  }
  CK_DEVICE Tokens keys(const View& x, Range<i64> range) const {
    const i64 kv_head = index / problem.group;
    if constexpr (PAGED)
      return {x,          x.at(0, kv_head, 0, 0), range.end - range.begin, &problem.pages, sequence_index,
              range.begin};
    return {x, x.at(sequence.batch, kv_head, sequence.kv_start + range.begin, 0), range.end - range.begin};
  }

  // S for one pair, from q . k.
  CK_DEVICE Score score(i64 row, i64 key, Real dot) const {
    const Range<i64> seen = problem.window.keys(row, sequence.q_len, sequence.kv_len);
    if (row >= sequence.q_len || key < seen.begin || key >= seen.end) return {-infinity()};
    if (problem.mask.data && !*problem.mask.at(sequence.batch, index, row, key)) return {-infinity()};
    if (!Point<MaskFunction>::alone(at(row, key)).is_shown()) return {-infinity()};
    const Real bias = problem.bias.data ? problem.bias.load(sequence.batch, index, row, key) : 0;
    // In float32 a softcap would round four times, each error about as large as that of the score itself.
    return problem.scores.is_capped() && problem.q.is_wide() ? visible_score<double>(row, key, dot, bias)
                                                             : visible_score<Real>(row, key, dot, bias);
  }

  template <class T>
  CK_DEVICE Score visible_score(i64 row, i64 key, T dot, T bias) const {
    const ScorePolicy<T> policy = problem.scores.as<T>();
    Values<T, 1> s = {dot};
    T argument = 0, slope = 1, derivative = policy.scale;
    policy.template apply<Tanh::accurate>(
        s, [&](auto add) { add(0, bias); }, Ignore{},
        [&](auto use) { use(0, Point<ScoreFunction>::alone(at(row, key))); },
        [&](auto of_tanh) { derivative *= policy.cap_scale * of_tanh(0); },
        [&](int, const auto& point) { argument = s[0], slope = point.slope(s[0]); });
    return {Real(s[0]), Real(argument), Real(slope), Real(derivative)};
  }
};

// BLOCK_M tokens of one sequence and head, and some of the columns of their result.
struct WorkTile {
  Sequence<i64> sequence;
  i64 sequence_index, head, first_token, first_column;
};

struct Grid {
  i64 tiles;
  i64 heads, token_tiles, column_tiles;  // for packed sequences, token_tiles counts slots

  // Under a causal mask the first keys and the last queries take longest, so they are scheduled first.
  template <int COLUMNS>
  CK_DEVICE WorkTile tile(const Sequences& sequences, i64 index, bool of_keys) const {
    const i64 column_tile = index % column_tiles, token_tile = index / column_tiles % token_tiles;
    const i64 head = index / column_tiles / token_tiles;
    SequenceTile<i64> at{head / heads, of_keys ? token_tile : token_tiles - 1 - token_tile};
    if (sequences.packed) {
      at = of_keys ? sequences.packed_tile<BLOCK_M, true>(at.tile)
                   : sequences.packed_tile<BLOCK_M, false>(at.tile);
    }
    return {sequences.at(at.sequence), at.sequence, head % heads, at.tile * BLOCK_M, column_tile * COLUMNS};
  }
};

}  // namespace ck::attention
