/* The recorder notes which functions of a test's process run, and which of its arrays are read. `src/record.rs` describes its two files. */

#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))
#define PAGE_SIZE 4096
#define FOLDER "/forge/test/functions/"

/* Why a record does not stand for all that a process has used of the program. */
enum trouble {
    NO_TROUBLE,
    TAKES_SIGTRAP,
    STARTS_ANOTHER_PROGRAM,
    READS_ITSELF,
    CANNOT_WATCH,
    LOG_IS_FULL,
    CHILD_DIED_OF_SIGTRAP,
};

/* Linux's own form of `struct sigaction`, which differs from the C library's. */
struct kernel_sigaction {
    void *handler;
    unsigned long flags;
    void *restorer;
    uint64_t mask;
};

struct array {
    uint32_t module, address, size;
};

struct watched_arrays {
    const struct array *arrays;
    uint32_t count;
    /* Where each module is loaded. */
    const uintptr_t *bases;
    /* The set in the record of those that count as read. */
    uint32_t *read;
};

/* Whether this process is the program, and has breakpoints. */
extern bool is_recording;
/* The `argv[0]` of the program. */
extern const char *own_name;

void note_trouble(enum trouble trouble);
/* Removes every breakpoint, and gives SIGTRAP back. */
void stop_recording(enum trouble trouble);
void note_start_of_main(void);
void note_end_of_main(void);
void note_end_of_process(void);
/* `caller` is an address in the code that has opened the file. */
void note_opened_file(int descriptor, const void *caller);

void watch_arrays(struct watched_arrays arrays);
void note_arrays_read(void);
void count_all_arrays_as_read(void);

static inline long system_call(long number, long a, long b, long c, long d, long e) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = 0;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
    return number;
}

static inline void add_to_set(uint32_t *set, uint32_t number) {
    __atomic_or_fetch(&set[number / 32], 1u << number % 32, __ATOMIC_SEQ_CST);
}

/* A sanitizer replaces the C library's functions, and is not ready when the recorder starts. */
static inline bool starts_with(const char *text, const char *start) {
    while (*start && *text == *start) {
        text++;
        start++;
    }
    return !*start;
}

static inline bool is_same_text(const char *first, const char *second) {
    return starts_with(first, second) && starts_with(second, first);
}
