cmake_minimum_required(VERSION 3.21)
project(kernels VERSION 1.0 LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(KERNELS_DATA_TYPE float CACHE STRING "The type of a tensor's elements: float or double")
set(KERNELS_BACKEND CPU CACHE STRING "What runs the kernels: CPU, HIP, CUDA or OpenCL")
configure_file(include/kernels/config.hpp.in include/kernels/config.hpp)

# Each kernel's text is compiled into the library, which turns it into a program at run time.
add_executable(embed tools/embed.cpp)
file(GLOB kernel_files CONFIGURE_DEPENDS kernels/*.kernel)
foreach(file IN LISTS kernel_files)
  cmake_path(GET file STEM name)
  add_custom_command(
    OUTPUT embedded/${name}.cpp
    COMMAND embed ${name} ${file} embedded/${name}.cpp
    DEPENDS embed ${file}
    VERBATIM)
  list(APPEND embedded_files embedded/${name}.cpp)
endforeach()

add_library(kernels SHARED src/program.cpp src/registry.cpp src/tensor.cpp ${embedded_files})
target_include_directories(kernels PUBLIC include ${PROJECT_BINARY_DIR}/include PRIVATE src)
set_target_properties(kernels PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 1)

if(KERNELS_BACKEND MATCHES "^(HIP|CUDA)$")
  enable_language(${KERNELS_BACKEND})
  target_sources(kernels PRIVATE src/backends/gpu.cu)
  set_source_files_properties(src/backends/gpu.cu PROPERTIES LANGUAGE ${KERNELS_BACKEND})
elseif(KERNELS_BACKEND STREQUAL OpenCL)
  find_package(OpenCL REQUIRED)
  target_sources(kernels PRIVATE src/backends/opencl.cpp)
  target_link_libraries(kernels PRIVATE OpenCL::OpenCL)
elseif(KERNELS_BACKEND STREQUAL CPU)
  target_sources(kernels PRIVATE src/backends/cpu.cpp)
else()
  message(FATAL_ERROR "There is no back end ${KERNELS_BACKEND}")
endif()

add_executable(apply tools/apply.cpp)
target_link_libraries(apply PRIVATE kernels)

find_package(GTest REQUIRED)
add_executable(kernels_gtest test/activation_test.cpp test/registry_test.cpp)
target_link_libraries(kernels_gtest PRIVATE kernels GTest::gtest_main)
enable_testing()
add_test(NAME kernels COMMAND kernels_gtest)

install(TARGETS kernels apply)
install(FILES include/kernels/tensor.hpp ${PROJECT_BINARY_DIR}/include/kernels/config.hpp DESTINATION include/kernels)
