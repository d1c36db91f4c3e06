// Runs a command under a seccomp filter that denies, on x86-64, what Docker's default profile denies to a container with
// the default capabilities. The list follows seccomp/default.json of the Moby project's profiles.
#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define ALLOW BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)
#define FAIL(error) BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | (error))
#define IF_EQUAL(value, length) BPF_JUMP(BPF_JMP | BPF_JEQ, value, 0, length)
#define DENY(name) IF_EQUAL(SYS_##name, 1), FAIL(EPERM)

#define NAMESPACES \
  (CLONE_NEWCGROUP | CLONE_NEWIPC | CLONE_NEWNET | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWUSER | CLONE_NEWUTS)

static struct sock_filter filter[] = {
    LOAD(nr),
    DENY(_sysctl), DENY(acct), DENY(add_key), DENY(bpf), DENY(clock_settime), DENY(delete_module), DENY(fanotify_init),
    DENY(finit_module), DENY(fsconfig), DENY(fsmount), DENY(fsopen), DENY(fspick), DENY(get_mempolicy),
    DENY(init_module), DENY(io_uring_enter), DENY(io_uring_register), DENY(io_uring_setup), DENY(ioperm), DENY(iopl),
    DENY(kcmp), DENY(kexec_file_load), DENY(kexec_load), DENY(keyctl), DENY(lookup_dcookie), DENY(mbind),
    DENY(migrate_pages), DENY(mount), DENY(mount_setattr), DENY(move_mount), DENY(move_pages), DENY(open_by_handle_at),
    DENY(open_tree), DENY(perf_event_open), DENY(pidfd_getfd), DENY(pivot_root), DENY(process_madvise), DENY(quotactl),
    DENY(quotactl_fd), DENY(reboot), DENY(request_key), DENY(set_mempolicy), DENY(set_mempolicy_home_node),
    DENY(setdomainname), DENY(sethostname), DENY(setns), DENY(settimeofday), DENY(swapoff), DENY(swapon), DENY(sysfs),
    DENY(syslog), DENY(umount2), DENY(unshare), DENY(uselib), DENY(userfaultfd), DENY(ustat), DENY(vhangup),
    IF_EQUAL(SYS_clone3, 1), FAIL(ENOSYS),
    IF_EQUAL(SYS_clone, 4), LOAD(args[0]), BPF_JUMP(BPF_JMP | BPF_JSET, NAMESPACES, 0, 1), FAIL(EPERM), ALLOW,
    // A process may ask for its personality, and choose only among these.
    IF_EQUAL(SYS_personality, 12), LOAD(args[0]),
    IF_EQUAL(0, 1), ALLOW, IF_EQUAL(8, 1), ALLOW, IF_EQUAL(0x20000, 1), ALLOW, IF_EQUAL(0x20008, 1), ALLOW,
    IF_EQUAL(0xffffffff, 1), ALLOW, FAIL(EPERM),
    ALLOW,
};

int main(int count, char **arguments) {
  struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
  if (count > 1 && !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)) {
    execvp(arguments[1], arguments + 1);
  }
  perror("like_docker COMMAND...");
  return 127;
}
