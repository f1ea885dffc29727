// How the main loop multiplies a K tile of 16-bit operands: straight into the accumulator of the whole tile.
#pragma once
#include "kernels/gemm/config.cuh"

namespace ck::gemm {

// The descriptor of a warpgroup's 64 rows of A. In either major they take as many bytes as one slab.
CK_DEVICE u32 descriptor_of_a(const Stage& stage, int warp) {
  return descriptor(stage.a.mn_major) + warp / 4 * (stage.a.mn_major.SLAB_BYTES / 16);
}

class Direct {
 public:
  using Partial = Accumulator<Config::BLOCK_N>;
  static constexpr bool PEELS_FIRST = false, OUTLASTS_K_TILE = true;
  static constexpr int UNROLL = 1;

  CK_DEVICE Direct(const Params& params, Shared& shared, int warp, int)
      : params(params), shared(shared), warp(warp) {}

  // wgmma takes the majors as immediates. Branching on them saves compiling a variant for each pair. This
  // calls use(issue) in the right branch, where issue(acc, descriptors, is_first) starts the wgmmas of a K
  // tile.
  template <class Use>
  CK_DEVICE void with_majors(Use use) const {
    constexpr bool ALONG_K = Config::GROUPING == Grouping::along_k;
    const bool a_is_mn_major = Config::IS_GROUPED ? ALONG_K : params.a_is_mn_major;
    const bool b_is_mn_major = ALONG_K || params.b_is_mn_major;
    if (a_is_mn_major) {
      b_is_mn_major ? use(issuer<true, true>()) : use(issuer<true, false>());
    } else {
      b_is_mn_major ? use(issuer<false, true>()) : use(issuer<false, false>());
    }
  }

  template <class Store, class Release>
  CK_DEVICE void multiply(Partial& acc, u32 at, bool is_first, Store, Release release) const {
    const auto descriptors = descriptors_of(at);
    with_majors([&](auto issue) { issue(acc, descriptors, is_first); });
    wgmma_wait_group<1>();  // The previous K tile's wgmmas have finished reading their stage.
    release();
  }

  CK_DEVICE Values<u32, 2> descriptors_of(u32 at) const {
    return {descriptor_of_a(shared.stages[at], warp), descriptor(shared.stages[at].b.mn_major)};
  }

  CK_DEVICE void finish(Partial& acc, u32) const { wgmma_wait<0>(acc); }

  template <class Store>
  CK_DEVICE void flush(Store) const {}

 private:
  const Params& params;
  Shared& shared;
  const int warp;

  template <bool A_MN_MAJOR, bool B_MN_MAJOR>
  static CK_DEVICE auto issuer() {
    return [](Partial& acc, Values<u32, 2> descriptors, bool is_first) {
      wgmma_async_slab<Config::Element, A_MN_MAJOR, B_MN_MAJOR>(acc, descriptors[0], descriptors[1],
                                                                !is_first);
    };
  }
};

}  // namespace ck::gemm
