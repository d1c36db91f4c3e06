/* The recorder notes which functions of a test's process run. `src/record.rs` describes its two files. */

#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))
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

/* Whether this process is the program, and has breakpoints. */
extern bool is_recording;
/* The `argv[0]` of the program. */
extern const char *own_name;

void note_trouble(enum trouble trouble);
/* Removes every breakpoint, and gives SIGTRAP back. */
void stop_recording(enum trouble trouble);
void note_start_of_main(void);
void note_end_of_main(void);
void note_opened_file(int descriptor);

/* A sanitizer replaces the C library's functions, and is not ready when the recorder starts. */
static inline bool is_same_text(const char *first, const char *second) {
    while (*first && *first == *second) {
        first++;
        second++;
    }
    return *first == *second;
}
