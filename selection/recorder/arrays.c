/* Notes which arrays a process reads. Each has pages of its own, and Linux maps a page only when it is first read.
 *
 * Where the page map may be wrong, an array counts as read. */

#include "recorder.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

/* The bits of an entry of `/proc/self/pagemap` that say that a page is present, or is being moved. */
#define WAS_MAPPED (3ul << 62)
#define ENTRIES_AT_ONCE 256

static struct watched_arrays watched;

static uintptr_t start_of(const struct array *array) { return watched.bases[array->module] + array->address; }

static void count_as_read(uint32_t number) { add_to_set(watched.read, number); }

void count_all_arrays_as_read(void) {
    for (uint32_t number = 0; number < watched.count; number++) {
        count_as_read(number);
    }
}

/* A launcher may have left SIGCHLD ignored, and a child then leaves no trace. */
static bool is_ignoring_children(void) {
    struct kernel_sigaction action = {0};
    system_call(SYS_rt_sigaction, SIGCHLD, 0, (long)&action, sizeof action.mask, 0);
    return action.handler == SIG_IGN;
}

void watch_arrays(struct watched_arrays arrays) {
    watched = arrays;
    /* Half of the memory that may be locked is left to the program. */
    struct rlimit limit = {0};
    system_call(SYS_getrlimit, RLIMIT_MEMLOCK, (long)&limit, 0, 0, 0);
    rlim_t room = limit.rlim_cur / 2;
    for (uint32_t number = 0; number < watched.count; number++) {
        long start = start_of(&watched.arrays[number]);
        long size = watched.arrays[number].size;
        /* A fault also maps the nearby pages of its mapping. Advice that alternates keeps each array in a mapping of its own. */
        system_call(SYS_madvise, start, size, number % 2 ? MADV_RANDOM : MADV_NORMAL, 0, 0);
        system_call(SYS_madvise, start, size, MADV_DONTNEED, 0, 0);
        /* A page that the kernel has taken back would look unread. */
        if ((rlim_t)size <= room && system_call(SYS_mlock2, start, size, MLOCK_ONFAULT, 0, 0) == 0) {
            room -= size;
        } else {
            count_as_read(number);
        }
    }
    if (watched.count > 0 && is_ignoring_children()) {
        count_all_arrays_as_read();
    }
}

/* A child reads through mappings of its own, which are gone by now. */
static bool has_had_a_child(void) {
    struct rusage of_the_ended;
    siginfo_t of_another;
    long options = WEXITED | WNOHANG | WNOWAIT | __WALL;
    return system_call(SYS_getrusage, RUSAGE_CHILDREN, (long)&of_the_ended, 0, 0, 0) != 0 || of_the_ended.ru_minflt > 0 ||
           system_call(SYS_waitid, P_ALL, 0, (long)&of_another, options, 0) != -ECHILD;
}

static bool may_have_been_read(const struct array *array, long page_map) {
    uint64_t entries[ENTRIES_AT_ONCE];
    uintptr_t end = (start_of(array) + array->size) / PAGE_SIZE;
    for (uintptr_t page = start_of(array) / PAGE_SIZE; page < end; page += ENTRIES_AT_ONCE) {
        long count = end - page < ENTRIES_AT_ONCE ? end - page : ENTRIES_AT_ONCE;
        long size = count * sizeof *entries;
        if (system_call(SYS_pread64, page_map, (long)entries, size, page * sizeof *entries, 0) != size) {
            return true;
        }
        for (long entry = 0; entry < count; entry++) {
            if (entries[entry] & WAS_MAPPED) {
                return true;
            }
        }
    }
    return false;
}

void note_arrays_read(void) {
    if (watched.count == 0) {
        return;
    }
    if (has_had_a_child()) {
        return count_all_arrays_as_read();
    }
    long page_map = system_call(SYS_open, (long)"/proc/self/pagemap", O_RDONLY, 0, 0, 0);
    for (uint32_t number = 0; number < watched.count; number++) {
        if (may_have_been_read(&watched.arrays[number], page_map)) {
            count_as_read(number);
        }
    }
    system_call(SYS_close, page_map, 0, 0, 0, 0);
}
