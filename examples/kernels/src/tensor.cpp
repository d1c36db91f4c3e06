#include "kernels/tensor.hpp"

#include "backend.hpp"
#include "registry.hpp"

namespace kernels {

Tensor apply(const std::string& kernel, const Tensor& input) {
  const Program program = parse(kernel_text(kernel));
  Tensor output = input;
  if (!output.empty()) run_in_place(program, output);
  return output;
}

}  // namespace kernels
