#include "program.hpp"

#include <algorithm>
#include <cmath>
#include <sstream>
#include <stdexcept>

namespace kernels {

Program::Program(const std::string& text) {
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream code(line.substr(0, line.find('#')));
    for (std::string word; code >> word;) words_.push_back(word);
  }
}

double Program::operator()(double x) const {
  std::vector<double> stack;
  const auto pop = [&stack] {
    if (stack.empty()) throw std::logic_error("a kernel lacks an operand");
    const double top = stack.back();
    stack.pop_back();
    return top;
  };
  for (const std::string& word : words_) {
    if (word == "x") {
      stack.push_back(x);
    } else if (word == "exp") {
      stack.push_back(std::exp(pop()));
    } else if (word == "+" || word == "*" || word == "/" || word == "max") {
      const double b = pop(), a = pop();
      stack.push_back(word == "+" ? a + b : word == "*" ? a * b : word == "/" ? a / b : std::max(a, b));
    } else {
      stack.push_back(std::stod(word));
    }
  }
  return pop();
}

}  // namespace kernels
