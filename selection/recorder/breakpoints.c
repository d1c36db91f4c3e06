/* Puts a breakpoint at the entry of each function, and notes and removes it when it is hit.
 *
 * A process passes through phases, and the breakpoints are set again at the start of each. All of this runs before the C
 * library is ready or in a signal handler, so it makes its own system calls. */

#include "recorder.h"

#include <fcntl.h>
#include <link.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <ucontext.h>

#define BREAKPOINT 0xcc
#define SIGNAL_STACK_SIZE (8 << 20)
#define MOST_MODULES 256
#define POPULATE_FOR_WRITING 23
/* The bit of MXCSR that nearly any arithmetic sets. */
#define WAS_INEXACT 0x20
#define SA_RESTORER 0x04000000

enum kind { PLAIN, INITIALISER, REGISTRATION };
enum phase { START_UP, MAIN, EXIT, PHASES };
/* In a listing's log, the phase in which a function ran is above its number. This one starts a step of the start-up. */
#define STARTS_A_STEP PHASES
#define PHASE_SHIFT 30

struct module {
    char name[256];
    unsigned char elf_header[sizeof(Elf64_Ehdr)];
    uint64_t header_address, dynamic_address, file_size;
    uint32_t first_function, functions;
};

struct table {
    uint32_t modules, arrays, functions, registrations, log_capacity, padding;
    struct module module[];
};

struct record {
    uint32_t trouble, start_ups_begun, start_ups_ended, processes_ended, floating_point_mode, log_length;
    uint32_t words[];
};

bool is_recording;
const char *own_name;

static const struct table *table;
static const uint32_t *addresses;
static const unsigned char *kinds;
/* It is a shared mapping, so forks and death tests add to it, and a crash loses nothing. */
static struct record *record;
static uintptr_t bases[MOST_MODULES];
static unsigned char *first_bytes;
/* The functions whose breakpoints have been hit in this phase. */
static uint32_t *hits;
static uint32_t hit_count;

static long first_thread;
static enum phase phase;
static uint32_t registrations_begun;
static uint32_t last_registration;
/* The breakpoint that ends the current step of the start-up, at its first function's return address. */
static unsigned char *end_of_step;
static unsigned char byte_at_end_of_step;

void return_from_handler(void);
__asm__(".text\n.hidden return_from_handler\nreturn_from_handler: mov $15, %eax\nsyscall");

static void set_handler(void *handler) {
    struct kernel_sigaction action = {handler, SA_SIGINFO | SA_ONSTACK | SA_RESTORER, return_from_handler, ~0ul};
    system_call(SYS_rt_sigaction, SIGTRAP, (long)&action, 0, sizeof action.mask, 0);
}

static void *map(size_t size, int protection, int flags, long descriptor) {
    long address = system_call(SYS_mmap, 0, size, protection, flags, descriptor);
    return address < 0 ? NULL : (void *)address;
}

/* A signal's frame would overwrite what the program has left on its stack, and so hide a read of an uninitialised variable. */
static void use_another_stack_for_signals(void) {
    stack_t stack = {.ss_size = SIGNAL_STACK_SIZE};
    stack.ss_sp = map(stack.ss_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    if (stack.ss_sp) {
        system_call(SYS_sigaltstack, (long)&stack, 0, 0, 0, 0);
    }
}

static bool make_writable(uintptr_t start, size_t size) {
    uintptr_t page = start - start % PAGE_SIZE;
    long status = system_call(SYS_mprotect, page, start + size - page, PROT_READ | PROT_WRITE | PROT_EXEC, 0, 0);
    /* Nearly every page gets a breakpoint, and one call copies them quicker than a fault for each. Linux 5.14 has it. */
    system_call(SYS_madvise, page, start + size - page, POPULATE_FOR_WRITING, 0, 0);
    return status == 0;
}

static bool is_listing(void) { return table->log_capacity > 0; }

static uint32_t words_in_a_set(void) { return (table->functions + 31) / 32; }

void note_trouble(enum trouble trouble) {
    if (record && (!record->trouble || trouble == CHILD_DIED_OF_SIGTRAP)) {
        record->trouble = trouble;
    }
}

static unsigned char *entry_of(uint32_t function) {
    uint32_t module = 0;
    while (function >= table->module[module].first_function + table->module[module].functions) {
        module++;
    }
    return (unsigned char *)(bases[module] + addresses[function]);
}

/* Gives -1 if no function starts there. */
static long function_at(uintptr_t address) {
    for (uint32_t module = 0; module < table->modules; module++) {
        uint32_t low = table->module[module].first_function;
        uint32_t high = low + table->module[module].functions;
        while (low < high) {
            uint32_t middle = low + (high - low) / 2;
            uintptr_t entry = bases[module] + addresses[middle];
            if (entry == address) {
                return middle;
            } else if (entry < address) {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
    }
    return -1;
}

static void note_hit(uint32_t function, uint32_t when) {
    if (!is_listing()) {
        add_to_set(&record->words[when * words_in_a_set()], function);
        return;
    }
    uint32_t position = __atomic_fetch_add(&record->log_length, 1, __ATOMIC_SEQ_CST);
    if (position < table->log_capacity) {
        record->words[position] = when << PHASE_SHIFT | function;
    } else {
        note_trouble(LOG_IS_FULL);
    }
}

static void enter_phase(enum phase next) {
    phase = next;
    uint32_t count = __atomic_exchange_n(&hit_count, 0, __ATOMIC_SEQ_CST);
    for (uint32_t hit = 0; hit < count && hit < table->functions; hit++) {
        *entry_of(hits[hit]) = BREAKPOINT;
    }
}

static void end_step_at(unsigned char *return_address) {
    if (!make_writable((uintptr_t)return_address, 1) || *return_address == BREAKPOINT) {
        return note_trouble(CANNOT_WATCH);
    }
    end_of_step = return_address;
    byte_at_end_of_step = *return_address;
    *return_address = BREAKPOINT;
}

static void remove_end_of_step(void) {
    if (end_of_step) {
        *end_of_step = byte_at_end_of_step;
        end_of_step = NULL;
    }
}

/* A listing tells each step of the start-up from the next. That takes too many traps for a test, which records all its
 * initialisers as one phase, and all its registrations as another. Gives the phase to note for `function`. */
static uint32_t follow_start_up(uint32_t function, unsigned char *return_address) {
    if (is_listing() && kinds[function] != PLAIN && phase == MAIN) {
        enter_phase(START_UP);
        end_step_at(return_address);
        return STARTS_A_STEP;
    }
    if (!is_listing() && kinds[function] == REGISTRATION && registrations_begun < table->registrations) {
        phase = START_UP;
        registrations_begun++;
        last_registration = function;
        end_step_at(return_address);
    }
    return phase;
}

static void finish_step(void) {
    remove_end_of_step();
    if (is_listing()) {
        enter_phase(MAIN);
    } else if (registrations_begun < table->registrations) {
        /* One function registers all the suites that share a fixture, and each call counts. */
        *entry_of(last_registration) = BREAKPOINT;
    } else {
        enter_phase(MAIN);
        __atomic_add_fetch(&record->start_ups_ended, 1, __ATOMIC_SEQ_CST);
    }
}

static void handle_trap(int signal, siginfo_t *information, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    unsigned char *address = (unsigned char *)registers[REG_RIP] - 1;
    bool is_a_breakpoint = information->si_code == SI_KERNEL;
    bool is_first_thread = system_call(SYS_gettid, 0, 0, 0, 0, 0) == first_thread;
    long function = is_a_breakpoint ? function_at((uintptr_t)address) : -1;
    if (is_a_breakpoint && address == end_of_step) {
        finish_step();
        if (!is_first_thread) {
            note_trouble(CANNOT_WATCH);
        }
    } else if (function >= 0) {
        /* What another thread runs belongs to no step of the start-up. */
        note_hit(function, is_first_thread ? follow_start_up(function, *(unsigned char **)registers[REG_RSP]) : MAIN);
        if (__atomic_exchange_n(address, first_bytes[function], __ATOMIC_SEQ_CST) == BREAKPOINT) {
            hits[__atomic_fetch_add(&hit_count, 1, __ATOMIC_SEQ_CST) % table->functions] = function;
        }
    } else {
        /* The program has raised the signal itself, and dies of it as it would without the recorder. */
        stop_recording(TAKES_SIGTRAP);
        system_call(SYS_tkill, system_call(SYS_gettid, 0, 0, 0, 0, 0), signal, 0, 0, 0);
        return;
    }
    registers[REG_RIP]--;
}

void stop_recording(enum trouble trouble) {
    note_trouble(trouble);
    is_recording = false;
    remove_end_of_step();
    for (uint32_t function = 0; function < table->functions; function++) {
        *entry_of(function) = first_bytes[function];
    }
    set_handler(SIG_DFL);
}

/* An initialiser can change how every case rounds, without any call or variable that would show it. */
static void note_floating_point_mode(void) {
    uint32_t of_sse;
    uint16_t of_x87;
    __asm__ volatile("stmxcsr %0\nfnstcw %1" : "=m"(of_sse), "=m"(of_x87));
    record->floating_point_mode = record->floating_point_mode * 31 + ((uint32_t)of_x87 << 16 | (of_sse & ~WAS_INEXACT));
}

void note_start_of_main(void) {
    note_floating_point_mode();
    if (is_listing() || table->registrations == 0) {
        __atomic_add_fetch(&record->start_ups_ended, 1, __ATOMIC_SEQ_CST);
    }
    enter_phase(MAIN);
}

void note_end_of_main(void) {
    if (is_listing()) {
        note_floating_point_mode();
        enter_phase(EXIT);
    }
    phase = EXIT;
}

void note_end_of_process(void) {
    /* A fork has not begun a start-up, so its end does not count. */
    if (system_call(SYS_getpid, 0, 0, 0, 0, 0) == first_thread) {
        note_arrays_read();
        __atomic_add_fetch(&record->processes_ended, 1, __ATOMIC_SEQ_CST);
    }
}

static const char *file_name_of(const struct link_map *loaded) {
    const char *name = loaded->l_name;
    for (const char *letter = name; *letter; letter++) {
        name = *letter == '/' ? letter + 1 : name;
    }
    return name;
}

/* A library's code is between its start and its dynamic section. */
static bool is_in_the_hip_runtime(uintptr_t address) {
    for (const struct link_map *loaded = _r_debug.r_map; loaded; loaded = loaded->l_next) {
        if (loaded->l_addr <= address && address < (uintptr_t)loaded->l_ld && starts_with(file_name_of(loaded), "libamdhip64.so")) {
            return true;
        }
    }
    return false;
}

/* Inode numbers differ between a sandbox's mounts, so a file of the same size counts as the same. */
void note_opened_file(int descriptor, const void *caller) {
    struct stat status;
    if (system_call(SYS_fstat, descriptor, (long)&status, 0, 0, 0) != 0) {
        return;
    }
    for (uint32_t module = 0; module < table->modules; module++) {
        if ((uint64_t)status.st_size != table->module[module].file_size) {
            continue;
        }
        /* Some versions of HIP's runtime take the device code that they are given from its file, and not from memory. */
        if (is_in_the_hip_runtime((uintptr_t)caller)) {
            count_all_arrays_as_read();
        } else {
            note_trouble(READS_ITSELF);
        }
    }
}

static bool is_loaded_as(const struct module *module, const struct link_map *loaded) {
    if (!is_same_text(file_name_of(loaded), module->name) || (uintptr_t)loaded->l_ld != loaded->l_addr + module->dynamic_address) {
        return false;
    }
    const unsigned char *header = (const unsigned char *)(loaded->l_addr + module->header_address);
    for (size_t position = 0; position < sizeof module->elf_header; position++) {
        if (header[position] != module->elf_header[position]) {
            return false;
        }
    }
    return true;
}

/* Finds each module of the table among those that are loaded, in the same order, and lets its code be written. */
static bool find_modules(void) {
    const struct link_map *loaded = _r_debug.r_map;
    for (uint32_t module = 0; module < table->modules; module++) {
        while (loaded && !is_loaded_as(&table->module[module], loaded)) {
            loaded = loaded->l_next;
        }
        if (!loaded || module == MOST_MODULES) {
            return false;
        }
        bases[module] = loaded->l_addr;
        const Elf64_Ehdr *header = (const Elf64_Ehdr *)(loaded->l_addr + table->module[module].header_address);
        const Elf64_Phdr *segments = (const Elf64_Phdr *)((const char *)header + header->e_phoff);
        for (const Elf64_Phdr *segment = segments; segment < segments + header->e_phnum; segment++) {
            bool is_code = segment->p_type == PT_LOAD && (segment->p_flags & PF_X);
            if (is_code && !make_writable(loaded->l_addr + segment->p_vaddr, segment->p_memsz)) {
                return false;
            }
        }
    }
    return true;
}

static bool open_table(void) {
    long file = system_call(SYS_open, (long)(FOLDER "table"), O_RDONLY, 0, 0, 0);
    if (file < 0) {
        return false;
    }
    table = map(system_call(SYS_lseek, file, 0, SEEK_END, 0, 0), PROT_READ, MAP_PRIVATE, file);
    system_call(SYS_close, file, 0, 0, 0, 0);
    return table != NULL;
}

static bool open_record(void) {
    size_t words = is_listing() ? table->log_capacity : PHASES * words_in_a_set() + (table->arrays + 31) / 32;
    size_t size = sizeof(struct record) + words * sizeof(uint32_t);
    long file = system_call(SYS_open, (long)(FOLDER "record"), O_RDWR | O_CREAT, 0644, 0, 0);
    if (file >= 0 && system_call(SYS_ftruncate, file, size, 0, 0, 0) == 0) {
        record = map(size, PROT_READ | PROT_WRITE, MAP_SHARED, file);
    }
    system_call(SYS_close, file, 0, 0, 0, 0);
    return record != NULL;
}

static void set_breakpoints(const struct module *module, unsigned char *base) {
    uint32_t end = module->first_function + module->functions;
    for (uint32_t function = module->first_function; function < end; function++) {
        unsigned char *entry = base + addresses[function];
        first_bytes[function] = *entry;
        *entry = BREAKPOINT;
    }
}

/* In any other program, such as CTest, the recorder does nothing. */
__attribute__((constructor)) static void start_recording(int count, char **arguments) {
    if (count < 1 || !open_table() || !is_loaded_as(&table->module[0], _r_debug.r_map) || !open_record()) {
        return;
    }
    __atomic_add_fetch(&record->start_ups_begun, 1, __ATOMIC_SEQ_CST);
    const struct array *arrays = (const struct array *)&table->module[table->modules];
    addresses = (const uint32_t *)&arrays[table->arrays];
    kinds = (const unsigned char *)&addresses[table->functions];
    hits = map(table->functions * (sizeof *hits + 1), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    uint64_t blocked = 0;
    system_call(SYS_rt_sigprocmask, SIG_BLOCK, 0, (long)&blocked, sizeof blocked, 0);
    if (record->trouble || !hits || (blocked >> (SIGTRAP - 1) & 1) || !find_modules()) {
        return note_trouble(CANNOT_WATCH);
    }
    first_bytes = (unsigned char *)&hits[table->functions];
    own_name = arguments[0];
    first_thread = system_call(SYS_gettid, 0, 0, 0, 0, 0);
    phase = is_listing() ? MAIN : START_UP;
    is_recording = true;
    if (!is_listing()) {
        watch_arrays((struct watched_arrays){arrays, table->arrays, bases, &record->words[PHASES * words_in_a_set()]});
    }
    use_another_stack_for_signals();
    set_handler(handle_trap);
    for (uint32_t module = 0; module < table->modules; module++) {
        set_breakpoints(&table->module[module], (unsigned char *)bases[module]);
    }
}
