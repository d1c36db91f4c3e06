// apply KERNEL NUMBER...: prints what the kernel makes of each number.
#include <iostream>

#include "kernels/tensor.hpp"

int main(int argc, char** argv) try {
  if (argc < 2) {
    std::cerr << "usage: apply KERNEL NUMBER...\n";
    return 2;
  }
  kernels::Tensor input;
  for (int i = 2; i < argc; ++i) input.push_back(static_cast<kernels::Scalar>(std::stod(argv[i])));
  for (const kernels::Scalar element : kernels::apply(argv[1], input)) std::cout << element << '\n';
} catch (const std::exception& error) {
  std::cerr << "apply: " << error.what() << '\n';
  return 1;
}
