#include <stdlib.h>

int is_mode_set = setenv("MODE", "usual", 1);
