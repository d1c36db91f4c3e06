/* The functions of the C library that the recorder stands in front of. Each goes on to the real one.
 *
 * None of the library's headers is included, since they rename some of these functions. */

#include "recorder.h"

#include <stdarg.h>

#define RTLD_NEXT ((void *)-1)
#define SIGTRAP 5
#define SIGCHLD 17
#define SIG_UNBLOCK 1

void *dlsym(void *handle, const char *name);
extern char **environ;

/* All these functions take at most seven arguments, each a number or a pointer. */
typedef long any_function(long, ...);

static any_function *next(any_function **known, const char *name) {
    if (!*known) {
        *known = (any_function *)dlsym(RTLD_NEXT, name);
    }
    return *known;
}

#define REAL(name) ({ static any_function *known; next(&known, #name); })

/* `main` ends the initialisers, and its return starts the destructors. */

static int (*real_main)(int, char **, char **);
static any_function *real_execve;

static int recorded_main(int count, char **arguments, char **variables) {
    /* GoogleTest starts a death test on a stack that is too small for `dlsym`. */
    next(&real_execve, "execve");
    if (is_recording) {
        note_start_of_main();
    }
    int status = real_main(count, arguments, variables);
    if (is_recording) {
        note_end_of_main();
    }
    return status;
}

EXPORTED int __libc_start_main(void *main, long b, long c, long d, long e, long f, long g) {
    real_main = main;
    /* The C library has yet to register the destructors, so this runs after them. */
    if (is_recording) {
        REAL(on_exit)((long)note_end_of_process, 0);
    }
    return REAL(__libc_start_main)((long)(is_recording ? recorded_main : main), b, c, d, e, f, g);
}

/* A handler that a library registers may run after `note_end_of_process`, so its reads would be missed. */
EXPORTED int on_exit(long function, long argument) {
    if (is_recording) {
        count_all_arrays_as_read();
    }
    return REAL(on_exit)(function, argument);
}

/* A breakpoint kills the process if SIGTRAP is blocked, and goes astray if the program handles that signal. */

struct signal_set {
    uint64_t words[16];
};

struct signal_action {
    void *handler;
    struct signal_set mask;
    int flags;
    void *restorer;
};

static void copy_without_sigtrap(struct signal_set *copy, const struct signal_set *set) {
    for (int word = 0; word < 16; word++) {
        copy->words[word] = word == 0 ? set->words[0] & ~(1ul << (SIGTRAP - 1)) : set->words[word];
    }
}

#define BLOCKS_SIGNALS(name)                                                 \
    EXPORTED int name(int how, const struct signal_set *set, void *old) {    \
        struct signal_set copy;                                              \
        if (is_recording && set && how != SIG_UNBLOCK) {                     \
            copy_without_sigtrap(&copy, set);                                \
            set = &copy;                                                     \
        }                                                                    \
        return REAL(name)(how, set, old);                                    \
    }
BLOCKS_SIGNALS(pthread_sigmask)
BLOCKS_SIGNALS(sigprocmask)

static void note_handler(int signal) {
    if (is_recording && signal == SIGTRAP) {
        stop_recording(TAKES_SIGTRAP);
    } else if (is_recording && signal == SIGCHLD) {
        /* If that signal is ignored, a child leaves no trace. */
        count_all_arrays_as_read();
    }
}

EXPORTED int sigaction(int signal, const struct signal_action *action, void *old) {
    struct signal_action copy;
    note_handler(signal);
    if (is_recording && action) {
        copy.handler = action->handler;
        copy.flags = action->flags;
        copy.restorer = action->restorer;
        copy_without_sigtrap(&copy.mask, &action->mask);
        action = &copy;
    }
    return REAL(sigaction)(signal, action, old);
}

#define SETS_A_HANDLER(name)                           \
    EXPORTED long name(int number, void *handler) {    \
        note_handler(number);                          \
        return REAL(name)(number, handler);            \
    }
SETS_A_HANDLER(__sysv_signal)
SETS_A_HANDLER(bsd_signal)
SETS_A_HANDLER(sigignore)
SETS_A_HANDLER(signal)
SETS_A_HANDLER(sigset)
SETS_A_HANDLER(sysv_signal)

/* There are more ways to block SIGTRAP, such as `sigsuspend`. A process that dies of that fails, and forge runs it again. A
 * death test's child may be expected to die, so its end is examined here. */
EXPORTED int waitpid(int process, int *status, int options) {
    int ended = REAL(waitpid)(process, status, options);
    if (is_recording && ended > 0 && status && (*status & 0x7f) == SIGTRAP) {
        note_trouble(CHILD_DIED_OF_SIGTRAP);
    }
    return ended;
}

/* Another program may run the same libraries unrecorded, or read them. */

static void note_another_program(void) {
    if (is_recording) {
        note_trouble(STARTS_ANOTHER_PROGRAM);
    }
}

/* Whether the LD_PRELOAD of `variables` starts with the recorder. */
static bool keeps_the_recorder(char *const *variables) {
    for (; variables && *variables; variables++) {
        if (starts_with(*variables, "LD_PRELOAD=" FOLDER)) {
            return true;
        }
    }
    return false;
}

EXPORTED int execve(const char *path, char *const *arguments, char *const *variables) {
    if (is_recording && !(path && is_same_text(path, own_name) && keeps_the_recorder(variables))) {
        note_another_program();
    }
    return next(&real_execve, "execve")((long)path, arguments, variables);
}

EXPORTED int execv(const char *path, char *const *arguments) { return execve(path, arguments, environ); }

#define STARTS_A_PROGRAM(name)                                               \
    EXPORTED long name(long a, long b, long c, long d, long e, long f) {     \
        note_another_program();                                              \
        return REAL(name)(a, b, c, d, e, f);                                 \
    }
STARTS_A_PROGRAM(execveat)
STARTS_A_PROGRAM(execvp)
STARTS_A_PROGRAM(execvpe)
STARTS_A_PROGRAM(fexecve)
STARTS_A_PROGRAM(popen)
STARTS_A_PROGRAM(posix_spawn)
STARTS_A_PROGRAM(posix_spawnp)
STARTS_A_PROGRAM(system)

/* These take their arguments as a list that ends with a null pointer. */
#define STARTS_A_PROGRAM_FROM_A_LIST(name, last_call)                        \
    EXPORTED int name(const char *path, char *first, ...) {                  \
        va_list list;                                                        \
        size_t count = 1;                                                    \
        va_start(list, first);                                               \
        for (char *word = first; word; word = va_arg(list, char *)) {        \
            count++;                                                         \
        }                                                                    \
        va_end(list);                                                        \
        char *arguments[count];                                              \
        va_start(list, first);                                               \
        for (size_t word = 0; word < count; word++) {                        \
            arguments[word] = word == 0 ? first : va_arg(list, char *);      \
        }                                                                    \
        note_another_program();                                              \
        int status = last_call;                                              \
        va_end(list);                                                        \
        return status;                                                       \
    }
STARTS_A_PROGRAM_FROM_A_LIST(execl, execve(path, arguments, environ))
STARTS_A_PROGRAM_FROM_A_LIST(execle, execve(path, arguments, va_arg(list, char **)))
STARTS_A_PROGRAM_FROM_A_LIST(execlp, REAL(execvp)((long)path, arguments))

/* A program that reads its own file, as for a backtrace, depends on all of that. */

#define CALLER __builtin_return_address(0)

#define OPENS_A_FILE(name)                                        \
    EXPORTED int name(long a, long b, long c, long d) {           \
        int descriptor = REAL(name)(a, b, c, d);                  \
        if (is_recording && descriptor >= 0) {                    \
            note_opened_file(descriptor, CALLER);                 \
        }                                                         \
        return descriptor;                                        \
    }
OPENS_A_FILE(__open64_2)
OPENS_A_FILE(__open_2)
OPENS_A_FILE(__openat64_2)
OPENS_A_FILE(__openat_2)
OPENS_A_FILE(open)
OPENS_A_FILE(open64)
OPENS_A_FILE(openat)
OPENS_A_FILE(openat64)

#define OPENS_A_STREAM(name)                                      \
    EXPORTED long name(long a, long b, long c) {                  \
        long stream = REAL(name)(a, b, c);                        \
        if (is_recording && stream) {                             \
            note_opened_file(REAL(fileno)(stream), CALLER);       \
        }                                                         \
        return stream;                                            \
    }
OPENS_A_STREAM(fopen)
OPENS_A_STREAM(fopen64)
OPENS_A_STREAM(freopen)
OPENS_A_STREAM(freopen64)
