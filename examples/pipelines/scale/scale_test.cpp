#include "scale.hpp"

#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>

TEST(Scale, Doubles) { EXPECT_EQ(scale(4, 2), 8); }

TEST(Scale, HasAVersion) { EXPECT_GE(scale_version(), 1); }

TEST(Scale, AgreesWithTheDatabase) {
  if (!std::getenv("DATABASE")) GTEST_SKIP() << "no database";
  std::ifstream database(std::getenv("DATABASE"));
  int rows = 0;
  for (Number value, factor, product; database >> value >> factor >> product; rows++) {
    EXPECT_EQ(scale(value, factor), product);
  }
  EXPECT_GT(rows, 0);
}
