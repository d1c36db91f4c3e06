#include <gtest/gtest.h>

#include <cmath>

#include "kernels/tensor.hpp"

class Activation : public testing::TestWithParam<double> {
 protected:
  static double run(const char* kernel) {
    return kernels::apply(kernel, {static_cast<kernels::Scalar>(GetParam())}).at(0);
  }
};

TEST_P(Activation, Relu) { EXPECT_NEAR(run("relu"), GetParam() > 0 ? GetParam() : 0, 1e-6); }

TEST_P(Activation, LeakyRelu) { EXPECT_NEAR(run("leaky_relu"), GetParam() * (GetParam() > 0 ? 1 : 0.01), 1e-6); }

TEST_P(Activation, Sigmoid) { EXPECT_NEAR(run("sigmoid"), (1 + std::tanh(GetParam() / 2)) / 2, 1e-6); }

INSTANTIATE_TEST_SUITE_P(Smoke, Activation, testing::Values(-8, -0.5, 0, 0.5, 8));
