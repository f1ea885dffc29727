// The score policy: how q . k becomes a score, for every attention kernel.
//
//   S = scale * q . k
//   S = softcap * tanh(S / softcap)   under a softcap
//   S = S + bias
//   S = score_mod(S, b, h, i, j)
//   S = -inf                          where a window, a length or a mask hides the key
#pragma once
#include "blocks/attention_program.cuh"

namespace ck::attention {

// A (batch, head, query, key) array: a mask, a bias or its gradient. Strides are in bytes, and 0 along a
// broadcast axis.
struct ScoreArray {
  u8* data;  // null if there is none
  i64 batch_stride, head_stride, query_stride, key_stride;

  template <class Int>
  CK_DEVICE u8* plane(Int batch, Int head) const {
    return data + batch * batch_stride + head * head_stride;
  }
};

// The hardware's tanh has a relative error of 2^-11.
enum class Tanh { hardware, accurate };

// That of the tensor-core kernels, which must all agree, since one's backward pass may follow another's
// forward.
template <class Element>
constexpr Tanh TANH_FOR = sizeof(Element) == 2 ? Tanh::hardware : Tanh::accurate;

struct Ignore {
  template <class... Arguments>
  CK_DEVICE void operator()(Arguments&&...) const {}
};

template <class Real>
struct ScorePolicy {
  Real scale;      // multiplies q . k, or under a softcap the tanh, and is then the softcap
  Real cap_scale;  // scale / softcap, or 0 for no cap

  CK_DEVICE bool is_capped() const { return !UNCAPPED && cap_scale != 0; }

  template <class Other>
  CK_DEVICE ScorePolicy<Other> as() const {
    return {Other(scale), Other(cap_scale)};
  }

  // Turns the dot products that a thread holds into scores. The kernel knows which query and key each s[i]
  // belongs to, and says how it reads their terms:
  //
  //   for_each_bias(add)      calls add(i, bias) for all i. If it calls it for none, and there is no score
  //                           function, `s` is left to be multiplied by `scale`, which a kernel can fold into
  //                           its exponent.
  //   for_each_hidden(hide)   calls hide(i) for each hidden key.
  //   for_each_point(use)     calls use(i, Point<ScoreFunction>) for all i, if there is a score function.
  //
  // A backward pass also gets what it needs for derivatives:
  //
  //   on_capped(derivative)   is called under a softcap, and derivative(i) is that of the tanh.
  //   on_point(i, point)      is called while s[i] is the argument that the function's derivatives need.
  //
  // A backward pass must reproduce the exact bits that went into the LSE, so each FMA is written out.
  template <Tanh TANH, class Scores, class Biases, class Hidden, class Points = Nothing,
            class Capped = Ignore, class OnPoint = Ignore>
  CK_DEVICE void apply(Scores& s, Biases for_each_bias, Hidden for_each_hidden, Points for_each_point = {},
                       Capped on_capped = {}, OnPoint on_point = {}) const {
    if (is_capped()) {
      unrolled<sizeof(Scores) / sizeof(Real)>([&](int i) {
        if constexpr (TANH == Tanh::hardware) {
          s[i] = ptx::tanh_approx(s[i] * cap_scale);
        } else {
          s[i] = tanh(s[i] * cap_scale);
        }
      });
      on_capped([&](int i) { return fma(-s[i], s[i], Real(1)); });
    }
    bool is_scaled = false;
    for_each_bias([&](int i, Real bias) { s[i] = fma(s[i], scale, bias), is_scaled = true; });
    if constexpr (ScoreFunction::EXISTS) {
      const Real factor = is_scaled ? 1 : scale;
      for_each_point([&](int i, const Point<ScoreFunction>& point) {
        // Adding to -0 changes nothing, so the compiler leaves only the function's term.
        s[i] = fma(s[i], factor, ScoreFunction::ONLY_ADDS ? point.value(Real(-0.0)) : Real(0));
        on_point(i, point);
        if (!ScoreFunction::ONLY_ADDS) s[i] = point.value(s[i]);
      });
    }
    for_each_hidden([&](int i) { s[i] = -infinity(); });
  }
};

}  // namespace ck::attention
