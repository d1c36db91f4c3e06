#include "program.hpp"

#include <map>
#include <sstream>
#include <stdexcept>

namespace kernels {

Program parse(const std::string& text) {
  const std::map<std::string, Op> names = {{"x", Op::Input},    {"exp", Op::Exp},  {"+", Op::Add},
                                           {"*", Op::Multiply}, {"/", Op::Divide}, {"max", Op::Max}};
  Program program;
  int depth = 0;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream code(line.substr(0, line.find('#')));
    for (std::string word; code >> word;) {
      const auto named = names.find(word);
      const Step step = named == names.end() ? Step{Op::Constant, std::stod(word)} : Step{named->second, 0};
      if (depth < operands(step.op)) throw std::logic_error("a kernel lacks an operand");
      depth += 1 - operands(step.op);
      if (depth > deepest_stack) throw std::logic_error("a kernel is nested too deeply");
      program.push_back(step);
    }
  }
  if (depth != 1) throw std::logic_error("a kernel must leave one value");
  return program;
}

}  // namespace kernels
