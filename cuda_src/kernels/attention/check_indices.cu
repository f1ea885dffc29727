// Sets a flag in host memory if a function reads an array out of range. The generated MaskFunction says
// where.
//
// Several CTAs share each score matrix. Unless an index varies with the pair (i, j), they evaluate only its
// first row and its first column, which hold every query, key and distance.
#include "blocks/attention_program.cuh"
#include "blocks/attention_sequences.cuh"

using namespace ck;
using namespace ck::attention;

struct Params {
  u32* flag;
  Sequences sequences;
  Divisor heads, ctas_per_plane;
  int all_pairs;
  ProgramInputs program;
};

constexpr int THREADS = 256;

extern "C" __global__ void __launch_bounds__(THREADS)
    attention_check_indices(const __grid_constant__ Params params) {
  const u32 plane = params.ctas_per_plane.quotient(blockIdx.x),
            cta = params.ctas_per_plane.remainder(blockIdx.x);
  const int b = params.heads.quotient(plane), h = params.heads.remainder(plane),
            ctas = params.ctas_per_plane.value;
  const Sequence<int> sequence = params.sequences.at(b);
  if (sequence.q_len <= 0 || sequence.kv_len <= 0) return;
  bool found = false;
  const auto look = [&](int i, int j) {
    found |= Point<MaskFunction>::alone({params.program, b, h, i, j}).is_shown();
  };
  if (params.all_pairs) {
    for (int i = cta; i < sequence.q_len; i += ctas) {
      for (int j = threadIdx.x; j < sequence.kv_len; j += THREADS) look(i, j);
    }
  } else {
    for (int n = cta * THREADS + threadIdx.x; n < sequence.q_len + sequence.kv_len; n += ctas * THREADS)
      look(n < sequence.q_len ? n : 0, max(n - sequence.q_len, 0));
  }
  if (found) *params.flag = 1;
}
