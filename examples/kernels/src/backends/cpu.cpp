#include "backend.hpp"

namespace kernels {

void run_in_place(const Program& program, Tensor& tensor) {
  for (Scalar& x : tensor) x = static_cast<Scalar>(evaluate(program.data(), program.data() + program.size(), x));
}

}  // namespace kernels
