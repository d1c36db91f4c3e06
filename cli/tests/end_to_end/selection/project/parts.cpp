#include "parts.h"

#include <stdlib.h>

#define SEPARATE __attribute__((noinline))

static volatile int one = 1;

SEPARATE int make_lazy_value() { return 7 * one; }
int lazy_value() {
    static int value = make_lazy_value();
    return value;
}

int on_a_thread() { return 11; }
void die_with_status() { _Exit(13); }

int Shape::corners() const { return 0; }
Shape::~Shape() {}
struct Square : Shape { /* no override */ };
Shape *make_square() { return new Square; }

static const int table[] = {2, 3, 5, 7};
int from_table(int position) { return table[position]; }

SEPARATE int step(int value) { return value * one; }
int from_switch(int choice) {
    switch (choice) {
    case 0: return step(20) + 1;
    case 1: return step(30) * 3;
    case 2: return step(40) - 5;
    case 3: return step(50) / 7;
    case 4: return step(60) % 9;
    case 5: return step(70) ^ 2;
    default: return 0;
    }
}

struct Expected {};
struct Unexpected {};
SEPARATE void throws() { if (one) throw Expected(); }
int catches() {
    try {
        throws();
    } catch (const Expected &) {
        return 1;
    }
    return 0;
}

__attribute__((cold, noinline)) int complain(int value) { return value * one; }
int rarely_taken(int value) {
    if (value < 0) return complain(17) + step(1);
    return step(value) + 1;
}

__attribute__((weak)) int hook() { return 1; }
int calls_a_hook() { return hook() + 1; }

__attribute__((used, section("plugins"))) static const int first_plugin = 4;
extern const int __start_plugins[], __stop_plugins[];
int sum_of_plugins() {
    int sum = 0;
    for (const int *plugin = __start_plugins; plugin < __stop_plugins; plugin++) sum += *plugin;
    return sum;
}

static void check_at_the_end() { if (one != 1) _Exit(1); }
void leave_a_check_for_the_end() { atexit(check_at_the_end); }

int parameter_count() { return 2; }
int untouched() { return 19; }
int never_called() { return 23; }

int line_number() { return __LINE__ % 2; }
