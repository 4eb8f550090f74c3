// Rounds a key to FP8 so that its errors cancel in the scores. reference/key_rounding.py states the rule and its reason.
#pragma once

#include "elements.h"
#include "runtime.h"

constexpr int KEY_MOVES = 4;  // as in ops.py

template <class Element>
class KeyRounding {
 public:
  // `queries` is [group, width]: those of the key's own token that attend to its head.
  KeyRounding(const float* queries, int group, int width, Scratch& scratch)
      : queries_(queries), group_(group), width_(width), padded_(round_up(width, LANES)) {
    errors_ = scratch.take<float>(4 * padded_ + group);
    steps_ = errors_ + padded_;
    costs_ = steps_ + padded_;
    rounded_ = costs_ + padded_;
    score_errors_ = rounded_ + padded_;
  }

  // The key over `scale`, in numbers that `Element` holds exactly.
  const float* round(const float* key, float scale) {
    round_to_nearest(key, scale);
    find_costs();
    for (int move = 0; move < KEY_MOVES; move++) {
      const int best = best_move();
      if (best < 0) break;
      for (int head = 0; head < group_; head++) score_errors_[head] += steps_[best] * queries_[head * width_ + best];
      rounded_[best] += steps_[best];
      steps_[best] = costs_[best] = 0;
    }
    return rounded_;
  }

 private:
  F32 query(int head, int i) const { return load_up_to(queries_ + head * width_ + i, width_ - i); }
  static F32 value_of(U8 codes) { return Element::read(&codes) * Element::READ_SCALE; }

  void round_to_nearest(const float* key, float scale) {
    for (int i = 0; i < padded_; i += LANES) {
      const F32 exact = max(min(load_up_to(key + i, width_ - i) / scale, splat(Element::LARGEST)), splat(-Element::LARGEST));
      const U8 codes = Element::narrow(exact);
      const F32 nearest = value_of(codes);
      const I32 away = (abs(exact) < abs(nearest)) - (abs(exact) > abs(nearest));  // a true comparison is -1
      store(rounded_ + i, nearest);
      store(errors_ + i, nearest - exact);
      store(steps_ + i, value_of(codes + __builtin_convertvector(away, U8)) - nearest);
    }
  }

  // The part of each move's cost that does not depend on the other moves, and the errors of the scores.
  void find_costs() {
    F32 total{};
    for (int i = 0; i < padded_; i += LANES) {
      F32 squares{};
      for (int head = 0; head < group_; head++) squares = madd(query(head, i), query(head, i), squares);
      store(costs_ + i, squares);
      total += squares;
    }
    const float mean = sum_lanes(total) / width_;
    for (int i = 0; i < padded_; i += LANES) {
      const F32 step = load<F32>(steps_ + i), error = load<F32>(errors_ + i);
      store(costs_ + i, step * (step * load<F32>(costs_ + i) + mean * (2.0f * error + step)));
    }
    for (int head = 0; head < group_; head++) {
      F32 sum{};
      for (int i = 0; i < padded_; i += LANES) sum = madd(query(head, i), load<F32>(errors_ + i), sum);
      score_errors_[head] = sum_lanes(sum);
    }
  }

  // The element whose move gains most, or -1 if none gains.
  int best_move() const {
    F32 gains{};
    I32 places{};
    for (int i = 0; i < padded_; i += LANES) {
      F32 slope{};
      for (int head = 0; head < group_; head++) slope = madd(query(head, i), splat(score_errors_[head]), slope);
      const F32 gain = -(2.0f * load<F32>(steps_ + i) * slope + load<F32>(costs_ + i));
      places = gain > gains ? lane_ids() + i : places;
      gains = max(gain, gains);
    }
    const float most = max_lanes(gains);
    return most > 0 ? int(-max_lanes(gains == most ? -to_float(places) : splat(-INFINITE))) : -1;
  }

  const float* const queries_;
  const int group_, width_, padded_;
  float* errors_;  // of rounding to the nearest
  float* steps_;   // from the nearest value to the one on the other side
  float* costs_;
  float* rounded_;
  float* score_errors_;
};
