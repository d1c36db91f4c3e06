#pragma once

#include <string>
#include <vector>

#include "evaluate.hpp"

namespace kernels {

using Program = std::vector<Step>;

// A kernel is a postfix expression in x: `x 0 max` is max(x, 0). A `#` starts a comment.
Program parse(const std::string& text);

}  // namespace kernels
