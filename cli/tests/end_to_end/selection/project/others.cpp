#include <gtest/gtest.h>

#include "parts.h"

TEST(Other, Untouched) { EXPECT_EQ(untouched(), 19); }

static int parameter(int number) { return 10 * number; }
struct Values : testing::TestWithParam<int> {};
TEST_P(Values, AreSmall) { EXPECT_LT(GetParam(), 3); }
INSTANTIATE_TEST_SUITE_P(From, Values, testing::Values(parameter(0), parameter_count()));
