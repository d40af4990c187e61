// How the CPU search collects one query's neighbours.
#pragma once

#include <algorithm>

#include "points/host.h"

namespace kp::points {

// Keeps the smallest of the keys that it is given. A key is two words as wide as T, the major one first.
template <class T>
class SmallestKeys {
 public:
  using Key = std::conditional_t<sizeof(T) == 4, uint64_t, unsigned __int128>;

  static KP_INLINE Key key(Bits<T> major, Bits<T> minor) { return Key{major} << 8 * sizeof(T) | minor; }
  static KP_INLINE Bits<T> major(Key key) { return static_cast<Bits<T>>(key >> 8 * sizeof(T)); }
  static KP_INLINE Bits<T> minor(Key key) { return static_cast<Bits<T>>(key); }

  explicit SmallestKeys(int32_t keep)
      : keep_(keep), rows_(ceil_div(keep, 4)), keys_(listed() ? 4 * rows_ : 2 * int64_t{keep}) {}

  KP_INLINE void clear() {
    size_ = 0;
    bar_ = kLast;
    if (listed()) std::fill(keys_.begin(), keys_.end(), kLast + (kStriped ? kBias : 0));
  }

  // Only a smaller key can still enter. Until the list is full, its major word is a NaN and above any index.
  KP_INLINE Key bar() const {
    return !listed() ? bar_ : kStriped ? keys_[last_place_] - kBias : keys_[keep_ - 1];
  }
  KP_INLINE int32_t size() const { return lesser<int64_t>(size_, keep_); }

  template <int kBytes>
  KP_INLINE void add(Key key) {
    if (!listed()) {
      if (key >= bar_) return;
      keys_[size_++] = key;
      if (size_ == keep_ || size_ == 2 * int64_t{keep_}) drop_largest();
    } else if constexpr (kStriped) {
      ++size_;
      insert_striped<kBytes>(bit_cast<double>(key + kBias));
    } else if (key < keys_[keep_ - 1]) {
      int64_t slot = lesser<int64_t>(size_++, keep_ - 1);
      for (; slot > 0 && key < keys_[slot - 1]; --slot) keys_[slot] = keys_[slot - 1];
      keys_[slot] = key;
    }
  }

  // Calls visit(slot, key) in ascending order.
  template <class Visit>
  KP_INLINE void finish(Visit visit) {
    if (!listed()) sort_pool();
    if (listed() && kStriped) {
      for (int32_t slot = 0, lane = 0; slot < size(); ++lane) {
        for (int32_t row = 0; row < rows_ && slot < size(); ++row)
          visit(slot++, keys_[4 * row + lane] - kBias);
      }
    } else {
      for (int32_t slot = 0; slot < size(); ++slot) visit(slot, keys_[slot]);
    }
  }

 private:
  // A short list is kept sorted. A long one is a pool of twice the size, cut down whenever it is full.
  KP_INLINE bool listed() const { return keep_ <= (kStriped ? 192 : 48); }

  // 64-bit keys are inserted without a branch, as doubles, for which every x86-64 has min and max. The bias
  // keeps them from being subnormal. The list runs down the four columns of `rows_` rows.
  static constexpr bool kStriped = sizeof(T) == 4;
  static constexpr uint64_t kBias = uint64_t{1} << 52;
  static constexpr Key kLast = kStriped ? Key{0x7fe} << 52 : ~Key{0} >> 1;

  template <int kBytes>
  KP_INLINE void insert_striped(double key) {
    constexpr int kLanes = kBytes / 8;
    double* rows = reinterpret_cast<double*>(keys_.data());
    const auto keys = key - Vec<double, kLanes>{};
    const auto bottom = load_vec<4>(rows + 4 * (rows_ - 1));
    const Vec<double, 4> wrapped{0, bottom[0], bottom[1], bottom[2]};
    for (int lane = 0; lane < 4; lane += kLanes) {
      auto before = load_vec<kLanes>(reinterpret_cast<const double*>(&wrapped) + lane);
      for (double *row = rows + lane, *end = row + 4 * rows_; row != end; row += 4) {
        const auto held = load_vec<kLanes>(row);
        store_vec(row, vec_min(held, vec_max(before, keys)));
        before = held;
      }
    }
  }

  __attribute__((noinline)) void drop_largest() {
    std::nth_element(keys_.begin(), keys_.begin() + keep_ - 1, keys_.begin() + size_);
    bar_ = keys_[keep_ - 1];
    size_ = keep_;
  }

  __attribute__((noinline)) void sort_pool() {
    if (size_ > keep_) drop_largest();
    std::sort(keys_.begin(), keys_.begin() + size_);
  }

  int32_t keep_, rows_;
  int32_t last_place_ = (keep_ - 1) % rows_ * 4 + (keep_ - 1) / rows_;
  int64_t size_ = 0;
  Key bar_ = kLast;
  std::vector<Key> keys_;
};

}  // namespace kp::points
