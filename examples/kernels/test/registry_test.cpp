#include <gtest/gtest.h>

#include "kernels/tensor.hpp"

TEST(Registry, RefusesAnUnknownKernel) { EXPECT_THROW(kernels::apply("softmax", {1}), std::invalid_argument); }

TEST(Registry, AcceptsAnEmptyTensor) { EXPECT_TRUE(kernels::apply("relu", {}).empty()); }
