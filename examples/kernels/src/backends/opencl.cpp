// Compiles each kernel when it is used, as MIOpen does.
#define CL_HPP_ENABLE_EXCEPTIONS
#define CL_HPP_MINIMUM_OPENCL_VERSION 120
#define CL_HPP_TARGET_OPENCL_VERSION 120
#include <CL/opencl.hpp>
#include <sstream>

#include "backend.hpp"

namespace kernels {

static std::string source_of(const Program& program) {
  std::ostringstream code;
  code << std::hexfloat << "kernel void run(global " << (sizeof(Scalar) == sizeof(float) ? "float" : "double")
       << "* elements) {\ndouble s[" << deepest_stack << "];\n";
  int depth = 0;
  for (const Step& step : program) {
    depth -= operands(step.op);
    const std::string a = "s[" + std::to_string(depth) + "]", b = "s[" + std::to_string(depth + 1) + "]";
    code << a << " = ";
    switch (step.op) {
      case Op::Input: code << "elements[get_global_id(0)]"; break;
      case Op::Constant: code << step.constant; break;
      case Op::Exp: code << "exp(" << a << ")"; break;
      case Op::Add: code << a << " + " << b; break;
      case Op::Multiply: code << a << " * " << b; break;
      case Op::Divide: code << a << " / " << b; break;
      case Op::Max: code << "fmax(" << a << ", " << b << ")"; break;
    }
    code << ";\n";
    ++depth;
  }
  return code.str() + "elements[get_global_id(0)] = s[0];\n}\n";
}

void run_in_place(const Program& program, Tensor& tensor) {
  const cl::Program compiled(source_of(program));
  compiled.build("-cl-std=CL1.2");
  cl::KernelFunctor<cl::Buffer> run(compiled, "run");
  const cl::Buffer elements(tensor.begin(), tensor.end(), false);
  run(cl::EnqueueArgs(tensor.size()), elements);
  cl::copy(elements, tensor.begin(), tensor.end());
}

}  // namespace kernels
