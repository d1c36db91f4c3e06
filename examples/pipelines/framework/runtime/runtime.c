#include "runtime.h"

int lanes(void) { return 64; }
