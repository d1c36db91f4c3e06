#include "scale.hpp"

Number scale(Number value, Number factor) { return value * factor; }
