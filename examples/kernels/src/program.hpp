#pragma once

#include <string>
#include <vector>

namespace kernels {

// A kernel is a postfix expression in x: `x 0 max` is max(x, 0). A `#` starts a comment.
class Program {
 public:
  explicit Program(const std::string& text);
  double operator()(double x) const;

 private:
  std::vector<std::string> words_;
};

}  // namespace kernels
