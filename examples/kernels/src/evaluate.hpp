// The arithmetic that the processor, HIP and CUDA share.
#pragma once

#include <math.h>

#if defined(__HIP__) || defined(__CUDACC__)
#define KERNELS_ANYWHERE __host__ __device__
#else
#define KERNELS_ANYWHERE
#endif

namespace kernels {

enum class Op { Input, Constant, Exp, Add, Multiply, Divide, Max };

struct Step {
  Op op;
  double constant;
};

constexpr int deepest_stack = 16;

KERNELS_ANYWHERE inline int operands(Op op) { return op == Op::Input || op == Op::Constant ? 0 : op == Op::Exp ? 1 : 2; }

KERNELS_ANYWHERE inline double evaluate(const Step* step, const Step* end, double x) {
  double stack[deepest_stack] = {};
  for (double* top = stack; step != end; ++step, ++top) {
    top -= operands(step->op);
    switch (step->op) {
      case Op::Input: *top = x; break;
      case Op::Constant: *top = step->constant; break;
      case Op::Exp: *top = exp(top[0]); break;
      case Op::Add: *top = top[0] + top[1]; break;
      case Op::Multiply: *top = top[0] * top[1]; break;
      case Op::Divide: *top = top[0] / top[1]; break;
      case Op::Max: *top = fmax(top[0], top[1]); break;
    }
  }
  return stack[0];
}

}  // namespace kernels
