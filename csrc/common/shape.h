// Shape checks with named dimensions. The Python twin is kernels_py/checks.py; one table of cases tests both.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>

namespace kp {

// A size, or a dim's value, that is not known.
inline constexpr int64_t kUnknown = -1;

// Takes the first size that it is matched with; every later use must agree.
struct Dim {
  const char* name;
  int64_t value;

  explicit Dim(const char* name = nullptr, int64_t value = kUnknown) : name(name), value(value) {}
  Dim(const Dim&) = delete;
  int64_t operator*() const { return value; }
};

// An integer, a dim or an operation on two expressions. It points at its operands, so build it in the call.
struct DimExpr {
  char op = 0;  // one of + - * / |, or 0 for a leaf
  const DimExpr *left = nullptr, *right = nullptr;
  Dim* dim = nullptr;
  int64_t constant = 0;

  DimExpr(int64_t constant) : constant(constant) {}
  DimExpr(Dim& dim) : dim(&dim) {}
  DimExpr(Dim&& dim) : dim(&dim) {}
  DimExpr(char op, const DimExpr& left, const DimExpr& right) : op(op), left(&left), right(&right) {}
};

inline DimExpr operator+(const DimExpr& a, const DimExpr& b) { return {'+', a, b}; }
inline DimExpr operator-(const DimExpr& a, const DimExpr& b) { return {'-', a, b}; }
inline DimExpr operator*(const DimExpr& a, const DimExpr& b) { return {'*', a, b}; }
inline DimExpr operator/(const DimExpr& a, const DimExpr& b) { return {'/', a, b}; }
inline DimExpr operator|(const DimExpr& a, const DimExpr& b) { return {'|', a, b}; }

// What to do with the sizes beyond the number of expressions.
enum class Rank { Exact, CombineFirst, IgnoreFirst, CombineLast, IgnoreLast };

using Sizes = std::span<const int64_t>;

// Binds the unbound dims, or throws and leaves them as they were.
void check_sizes(Sizes sizes, const char* name, std::span<const DimExpr> expected, Rank rank);

}  // namespace kp
