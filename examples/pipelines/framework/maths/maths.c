#include "maths.h"

#include <runtime.h>

int waves(int threads) { return (threads + lanes() - 1) / lanes(); }
