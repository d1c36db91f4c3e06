// Prints the file `f` of the folder that it is given, having reached it in the way that it is told.
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <linux/io_uring.h>
#include <linux/openat2.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>

static char path[4096];

static void *open_it(void *unused) { return (void *)(long)open(path, O_RDONLY); }

static void ignore(int signal) {}

// Falls back on the plain call, as programs must.
static int through_a_ring(void) {
  struct io_uring_params given = {0};
  int ring = syscall(SYS_io_uring_setup, 1, &given);
  if (ring < 0) return open(path, O_RDONLY);
  char *queues = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
  struct io_uring_sqe *request = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);
  *request = (struct io_uring_sqe){.opcode = IORING_OP_OPENAT, .fd = AT_FDCWD, .addr = (long)path};
  *(unsigned *)(queues + given.sq_off.tail) = 1;
  syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, 0, 0);
  return ((struct io_uring_cqe *)(queues + given.cq_off.cqes))->res;
}

static int reach(const char *way, const char *folder) {
  if (!strcmp(way, "openat")) return openat(open(folder, O_PATH), "f", O_RDONLY);
  if (!strcmp(way, "openat2")) return syscall(SYS_openat2, AT_FDCWD, path, &(struct open_how){0}, sizeof(struct open_how));
  if (!strcmp(way, "fchdir")) return fchdir(open(folder, O_PATH)) ? -1 : open("f", O_RDONLY);
  if (!strcmp(way, "ring")) return through_a_ring();
  if (!strcmp(way, "reopen")) {
    sprintf(path, "/proc/self/fd/%d", open(path, O_PATH));
  } else if (!strcmp(way, "undumpable")) {
    prctl(PR_SET_DUMPABLE, 0);
  } else if (!strcmp(way, "thread")) {
    pthread_t thread;
    void *file;
    pthread_create(&thread, 0, open_it, 0);
    pthread_join(thread, &file);
    return (long)file;
  } else if (!strcmp(way, "signals")) {
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, 0);
    sigaction(SIGRTMIN + 3, &(struct sigaction){.sa_handler = ignore}, 0);
    raise(SIGRTMIN + 3);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, 0);
    for (int round = 0; round < 2000; round++)
      if (access(path, R_OK)) return -1;
  } else if (!strcmp(way, "fexecve")) {
    fexecve(open(strcat(path, ".elf"), O_PATH), (char *[]){"f", 0}, (char *[]){0});
  } else if (!strcmp(way, "int80")) {
    char *low = strcpy(mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1, 0), path);
    int file;
    __asm__ volatile("int $0x80" : "=a"(file) : "a"(5), "b"(low), "c"(O_RDONLY) : "memory", "r8", "r9", "r10", "r11");
    return file;
  }
  return open(path, O_RDONLY);
}

int main(int count, char **arguments) {
  sprintf(path, "%s/f", arguments[2]);
  char byte;
  return read(reach(arguments[1], arguments[2]), &byte, 1) != 1 || printf("%c\n", byte) < 0;
}
