#include "common/shape.h"

#include <optional>
#include <string>

#include "common/error.h"

namespace kp {
namespace {

std::string show(int64_t size) { return size == kUnknown ? "?" : std::to_string(size); }

std::string show(const DimExpr& e, bool nested = false) {
  if (e.dim) return e.dim->name ? e.dim->name + ("(" + show(e.dim->value) + ")") : show(e.dim->value);
  if (!e.op) return std::to_string(e.constant);
  const std::string text =
      show(*e.left, true) + (e.op == '/' ? "//" : std::string(1, e.op)) + show(*e.right, true);
  return nested ? "(" + text + ")" : text;
}

template <class T>
std::string join(std::span<const T> items, const char* separator = ", ") {
  std::string text;
  for (const T& item : items) text += (text.empty() ? "" : separator) + show(item);
  return text;
}

// Remembers the dims that it binds, so that a failed check can be undone.
class Matcher {
 public:
  bool match(const DimExpr& e, int64_t size) {
    if (e.dim && e.dim->value == kUnknown) return size >= 0 && bind(*e.dim, size);
    // A branch binds as its last step, so one that fails has bound nothing.
    if (e.op == '|') return match(*e.left, size) || match(*e.right, size);
    if (const auto value = evaluate(e)) return *value == size;
    const auto left = evaluate(*e.left), right = evaluate(*e.right);
    if (e.op == '*' || e.op == '/' || !(left || right)) unsolvable(e);
    if (left) return match(*e.right, e.op == '+' ? size - *left : *left - size);
    return match(*e.left, e.op == '+' ? size - *right : size + *right);
  }

  void undo() {
    while (bound_count_ > 0) bound_[--bound_count_]->value = kUnknown;
  }

 private:
  static constexpr int kMaxBound = 64;

  bool bind(Dim& dim, int64_t size) {
    if (bound_count_ == kMaxBound) fail_runtime({"one check can bind at most ", kMaxBound, " dims"});
    dim.value = size;
    bound_[bound_count_++] = &dim;
    return true;
  }

  // An alternative has no one value: it can only be matched.
  std::optional<int64_t> evaluate(const DimExpr& e) {
    if (e.dim) return e.dim->value == kUnknown ? std::nullopt : std::optional(e.dim->value);
    if (!e.op) return e.constant;
    if (e.op == '|') return std::nullopt;
    const auto a = evaluate(*e.left), b = evaluate(*e.right);
    if (!a || !b) return std::nullopt;
    if (e.op != '/') return e.op == '+' ? *a + *b : e.op == '-' ? *a - *b : *a * *b;
    if (*b == 0) unsolvable(e);
    return *a / *b - (*a % *b != 0 && (*a < 0) != (*b < 0));  // rounds down, as Python does
  }

  [[noreturn]] void unsolvable(const DimExpr& e) {
    const std::string text = show(e);
    undo();
    fail_runtime({"cannot solve ", text.c_str(), " for a size"});
  }

  Dim* bound_[kMaxBound];
  int bound_count_ = 0;
};

int64_t product(Sizes sizes) {
  int64_t total = 1;
  for (int64_t size : sizes) {
    if (size == kUnknown) return kUnknown;
    total *= size;
  }
  return total;
}

// The sizes as the check saw them: [2*3, 4] when combined, (2, 3)[4] when ignored.
std::string show(Sizes sizes, size_t extra, Rank rank) {
  const size_t rest = sizes.size() - extra;
  if (extra == 0) return "[" + join(sizes) + "]";
  if (rank == Rank::IgnoreFirst) return "(" + join(sizes.first(extra)) + ")[" + join(sizes.last(rest)) + "]";
  if (rank == Rank::IgnoreLast) return "[" + join(sizes.first(rest)) + "](" + join(sizes.last(extra)) + ")";
  if (rank == Rank::CombineFirst)
    return "[" + join(sizes.first(extra), "*") + "*" + join(sizes.last(rest)) + "]";
  return "[" + join(sizes.first(rest)) + "*" + join(sizes.last(extra), "*") + "]";
}

}  // namespace

void check_sizes(Sizes sizes, const char* name, std::span<const DimExpr> expected, Rank rank) {
  const size_t count = expected.size();
  if (count == 0 && (rank == Rank::CombineFirst || rank == Rank::CombineLast)) {
    fail_runtime({"cannot solve for combined sizes without an expression"});
  }
  if (rank == Rank::Exact ? sizes.size() != count : sizes.size() < count) {
    fail_argument({name, " has shape [", join(sizes).c_str(), "] of rank ", sizes.size(), ", expected [",
                   join(expected).c_str(), "] of rank ", count, rank == Rank::Exact ? "" : " or more"});
  }
  const size_t extra = sizes.size() - count;
  const size_t skipped = rank == Rank::CombineFirst || rank == Rank::IgnoreFirst ? extra : 0;
  Matcher matcher;
  for (size_t i = 0; i < count; ++i) {
    int64_t size = sizes[skipped + i];
    if (rank == Rank::CombineFirst && i == 0) size = product(sizes.first(extra + 1));
    if (rank == Rank::CombineLast && i == count - 1) size = product(sizes.last(extra + 1));
    if (size == kUnknown || matcher.match(expected[i], size)) continue;
    matcher.undo();
    fail_argument(
        {name, " has shape ", show(sizes, extra, rank).c_str(), ", expected [", join(expected).c_str(), "]"});
  }
}

}  // namespace kp
