#pragma once

#include <string>
#include <vector>

#include "kernels/config.hpp"

namespace kernels {

using Tensor = std::vector<Scalar>;

// Runs the named kernel on each element. Throws std::invalid_argument if there is no such kernel.
Tensor apply(const std::string& kernel, const Tensor& input);

}  // namespace kernels
