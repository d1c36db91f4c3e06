#include "kernels/tensor.hpp"

#include "program.hpp"
#include "registry.hpp"

namespace kernels {

Tensor apply(const std::string& kernel, const Tensor& input) {
  const Program program(kernel_text(kernel));
  Tensor output;
  for (const Scalar element : input) output.push_back(static_cast<Scalar>(program(element)));
  return output;
}

}  // namespace kernels
