#pragma once

#include "kernels/tensor.hpp"
#include "program.hpp"

namespace kernels {

// Replaces each element, of which there is at least one. Each file in backends/ defines this.
void run_in_place(const Program& program, Tensor& tensor);

}  // namespace kernels
