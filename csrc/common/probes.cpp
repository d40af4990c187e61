// Operators through which the tests reach the native checks and the workspace of an installed wheel.
#include <deque>

#include "common/binding.h"

namespace kp {
namespace {

// `program` holds expressions in postfix order as pairs: ('#', constant), ('d', 0 to 2 for n, m and an
// unnamed dim) or (operator, 0). Gives the values of the dims, which come in `values`, and the message of a
// mismatch.
std::tuple<std::vector<int64_t>, std::string> _probe_shape(const Tensor&, std::vector<int64_t> sizes,
                                                           std::vector<int64_t> program,
                                                           std::vector<int64_t> values, int64_t rank) {
  Dim dims[] = {Dim("n", values.at(0)), Dim("m", values.at(1)), Dim(nullptr, values.at(2))};
  std::deque<DimExpr> operands;
  std::vector<DimExpr> stack;
  for (size_t i = 0; i + 1 < program.size(); i += 2) {
    const int64_t code = program[i], argument = program[i + 1];
    if (code == '#') {
      stack.emplace_back(argument);
    } else if (code == 'd') {
      KP_CHECK(0 <= argument && argument < 3, "there is no dim ", argument);
      stack.emplace_back(dims[argument]);
    } else {
      const DimExpr &left = operands.emplace_back(stack.at(stack.size() - 2)),
                    &right = operands.emplace_back(stack.back());
      stack.pop_back();
      stack.back() = DimExpr(code, left, right);
    }
  }
  std::string message;
  try {
    check_sizes(sizes, "x", stack, static_cast<Rank>(rank));
  } catch (const std::invalid_argument& error) {
    message = error.what();
  }
  return {{*dims[0], *dims[1], *dims[2]}, message};
}

void _probe_tensors(const Tensor& a, const Tensor& b, std::string check) {
  if (check == "cuda") check_cuda(a, "a");
  if (check == "contiguous") check_contiguous(a, "a");
  if (check == "dtype") check_dtype(a, "a", {DType::Int32, DType::Int64});
  if (check == "same_dtype") check_same_dtype({{"a", a}, {"b", b}});
  if (check == "same_device") check_same_device({{"a", a}, {"b", b}});
}

// The bytes that a kernel gets for its `need` and `want`.
int64_t _probe_workspace(const Tensor& like, int64_t need, int64_t want, int64_t max_temp_mem_MB) {
  int64_t granted = 0;
  with_workspace(like, max_temp_mem_MB,
                 [&](Workspace& workspace) { granted = workspace.take_up_to<char>(need, want).count; });
  return granted;
}

KP_OPERATOR(_probe_shape,
            "(Tensor like, int[] sizes, int[] program, int[] values, int rank) -> (int[], str)");
KP_OPERATOR(_probe_tensors, "(Tensor a, Tensor b, str check) -> ()");
KP_OPERATOR(_probe_workspace, "(Tensor like, int need, int want, int max_temp_mem_MB) -> int");

}  // namespace
}  // namespace kp
