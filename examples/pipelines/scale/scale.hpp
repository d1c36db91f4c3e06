#pragma once

#include "number.hpp"

extern "C" Number scale(Number value, Number factor);
extern "C" int scale_version();
