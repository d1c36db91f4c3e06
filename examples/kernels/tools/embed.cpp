// embed NAME KERNEL OUTPUT: writes a C++ file that registers the kernel's text.
#include <fstream>
#include <iostream>

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "usage: embed NAME KERNEL OUTPUT\n";
    return 2;
  }
  std::ifstream kernel(argv[2]);
  std::ofstream output(argv[3]);
  output << "#include \"registry.hpp\"\n"
         << "static const char text[] = R\"kernel(" << kernel.rdbuf() << ")kernel\";\n"
         << "static const bool registered = kernels::register_kernel(\"" << argv[1] << "\", text);\n";
  return kernel && output.flush() ? 0 : 1;
}
