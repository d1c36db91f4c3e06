#include "parts.h"

int initial = 29;
int initial_value() { return initial; }

__attribute__((noinline)) int construct() {
    volatile int value = 31;
    return value;
}
int constructed = construct();
int constructed_value() { return constructed; }

const char *version() { return "commit 0123abc"; }
