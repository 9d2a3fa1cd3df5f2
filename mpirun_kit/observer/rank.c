/* Asks MPI how far a rank's process has come when it ends. It wraps none of MPI's calls, so any MPI will do.
 *
 * MPIRUN_KIT_RANK is "TOP PIPE SEVERAL VARIABLE PATH":
 *
 *   TOP       ten digits: the rank's first process, which writes its id over the zeros
 *   PIPE      the inode of the wrapper's pipe, which PATH then is. With 0 there is no wrapper, and PATH is the launch's folder
 *   SEVERAL   1 if the launch has other ranks
 *   VARIABLE  holds the rank's number
 *
 * Each process leaves notes for the top one: rank_wrapper.pl, or this library in a rank that has no wrapper.
 *
 *   began      a program that calls MPI_Init has started
 *   unstarted  it has ended without that call
 *   inside     a process has ended between MPI_Init and MPI_Finalize
 *   early      and its status of 0 has been made 1
 *   finalized  a process has ended after MPI_Finalize
 *   cleared    a program was run without the launch's variables
 */
#include "observer.h"

#include <sys/mman.h>
#include <sys/utsname.h>

enum note { NOTHING, BEGAN, UNSTARTED, INSIDE, EARLY, FINALIZED, CLEARED };
static const char *const NOTES[] = {"", "began", "unstarted", "inside", "early", "finalized", "cleared"};

DECLARE_NEXT(_exit);

static pid_t process; /* a forked child is not the rank. 0 outside a rank, and once its end is noted */
static bool is_top, is_one_of_several, is_mpi_program;
static unsigned long pipe_inode;
static char rank[16] = "?", destination[PATH_MAX];

/* --- Asking MPI. dlsym cannot see a library that was loaded privately, as mpi4py's is. */

struct symbols {
    const ElfW(Sym) *table;
    const char *names;
    size_t count;
};

static struct symbols symbols_of(const struct dl_phdr_info *object) {
    struct symbols found = {0};
    const ElfW(Dyn) *entry = NULL;
    for (int index = 0; index < object->dlpi_phnum; index++)
        if (object->dlpi_phdr[index].p_type == PT_DYNAMIC)
            entry = (const void *)(object->dlpi_addr + object->dlpi_phdr[index].p_vaddr);
    for (; entry && entry->d_tag != DT_NULL; entry++) {
        ElfW(Addr) at = entry->d_un.d_ptr; /* the loader relocates it, unless the section is read-only */
        const Elf32_Word *words = (const void *)(at < object->dlpi_addr ? object->dlpi_addr + at : at);
        if (entry->d_tag == DT_SYMTAB) found.table = (const void *)words;
        if (entry->d_tag == DT_STRTAB) found.names = (const void *)words;
        if (entry->d_tag == DT_HASH) found.count = words[1];
        if (entry->d_tag == DT_GNU_HASH && !found.count) { /* the last symbol ends the chain of the highest bucket */
            const Elf32_Word *buckets = words + 4 + words[2] * (sizeof(ElfW(Addr)) / 4), *chains = buckets + words[0];
            size_t last = 0;
            for (size_t index = 0; index < words[0]; index++)
                if (buckets[index] > last) last = buckets[index];
            while (last && !(chains[last - words[1]] & 1)) last++;
            found.count = last ? last + 1 : words[1];
        }
    }
    return found.table && found.names ? found : (struct symbols){0};
}

static int is_mpi_library(struct dl_phdr_info *object, size_t size, void *unused) {
    (void)size, (void)unused;
    return !strncmp(basename(object->dlpi_name), "libmpi", 6);
}

static int calls_init(struct dl_phdr_info *object, size_t size, void *unused) {
    if (is_mpi_library(object, size, unused)) return 0;
    struct symbols symbols = symbols_of(object);
    for (const ElfW(Sym) *symbol = symbols.table; symbols.count--; symbol++) {
        if (symbol->st_shndx != SHN_UNDEF) continue;
        const char *name = symbols.names + symbol->st_name;
        if (!strncasecmp(name, "mpi_init", 8) && (name[8] == '\0' || name[8] == '_')) return 1;
    }
    return 0;
}

static bool answers_yes(const struct dl_phdr_info *object, const char *question) {
    struct symbols symbols = symbols_of(object);
    int answer = 0;
    for (const ElfW(Sym) *symbol = symbols.table; symbols.count--; symbol++)
        if (symbol->st_shndx != SHN_UNDEF && !strcmp(symbols.names + symbol->st_name, question)) {
            ((int (*)(int *))(object->dlpi_addr + symbol->st_value))(&answer);
            break;
        }
    return answer;
}

static int progress_in(struct dl_phdr_info *object, size_t size, void *unused) {
    if (!is_mpi_library(object, size, unused)) return NOTHING;
    return answers_yes(object, "PMPI_Finalized") ? FINALIZED : answers_yes(object, "PMPI_Initialized") ? INSIDE : NOTHING;
}

/* --- Notes and reports. Each node has files of its own, since NFS keeps appended lines whole only within one. */

static int open_file(const char *kind, int flags) {
    char path[PATH_MAX + 128];
    struct utsname host;
    struct stat status;
    if (pipe_inode) /* the wrapper may have gone, and another process may have its id */
        return !stat(destination, &status) && status.st_ino == pipe_inode ? open(destination, flags | O_NONBLOCK) : -1;
    uname(&host);
    snprintf(path, sizeof path, "%s/%s.%s", destination, kind, host.nodename);
    return open(path, flags, 0666);
}

static void append(const char *kind, const char *line) {
    int file = open_file(kind, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC);
    if (file < 0) return;
    (void)!write(file, line, strlen(line));
    close(file);
}

static void note(enum note what) {
    char line[64];
    snprintf(line, sizeof line, " %s:%s\n", rank, NOTES[what]);
    if (what != NOTHING && !is_top) append("notes", line);
}

/* Of what this rank's other processes have noted, that which decides. */
static enum note noted_by_others(void) {
    static const enum note by_weight[] = {INSIDE, FINALIZED, UNSTARTED, BEGAN, NOTHING};
    const enum note *found = by_weight;
    int file = open_file("notes", O_RDONLY | O_CLOEXEC);
    if (file < 0) return NOTHING;
    size_t size = lseek(file, 0, SEEK_END);
    char line[64], *text = mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);
    close(file);
    if (text == MAP_FAILED) return NOTHING;
    while (*found && !memmem(text, size, line, snprintf(line, sizeof line, " %s:%s\n", rank, NOTES[*found]))) found++;
    munmap(text, size);
    return *found;
}

/* In the form of rank_wrapper.pl's. */
static void report(const char *end, bool has_failed) {
    char line[256];
    struct utsname host;
    size_t length = strlen(destination);
    uname(&host);
    snprintf(line, sizeof line, "mpirun-kit: rank=%s host=%s pid=%d end=%s launch=%.8s\n", rank, host.nodename,
             (int)getpid(), end, destination + (length > 8 ? length - 8 : 0));
    append(has_failed ? "failed" : "outside", line);
    if (has_failed) (void)!write(STDERR_FILENO, line, strlen(line));
}

/* --- The ends of a process */

/* Return whether a status of 0 would be a false success. */
static bool leaves(int status, bool is_replaced) {
    if (getpid() != process) return false;
    int kept = errno;
    enum note progress = dl_iterate_phdr(progress_in, NULL) ?: is_mpi_program ? UNSTARTED : NOTHING;
    if (is_replaced && is_top && progress == FINALIZED) is_top = false; /* what it becomes is the top one */
    if (!is_replaced) process = 0;
    note(progress);
    bool is_rank_over = is_top && !is_replaced && !(status & 255);
    if (is_rank_over && progress <= UNSTARTED) progress = noted_by_others() ?: progress;
    bool is_early = !(status & 255) && (progress == INSIDE || progress == BEGAN);
    bool is_before_init = is_rank_over && progress == UNSTARTED;
    if (is_early) pipe_inode ? note(EARLY) : report("early", true);
    if (is_before_init) report(is_one_of_several ? "unstarted" : "outside unstarted=1", is_one_of_several);
    errno = kept;
    return is_early || (is_before_init && is_one_of_several);
}

/* It was set before main's own, so it runs last: after Fortran has flushed its files, and after any handler that
 * calls MPI_Finalize. glibc lets a handler call exit again, and then flushes C's streams as usual. */
static void at_exit(int status, void *unused) {
    (void)unused;
    if (leaves(status, false)) exit(1);
}

EXPORTED void _exit(int status) {
    NEXT(_exit)(leaves(status, false) ? 1 : status);
    __builtin_unreachable();
}

EXPORTED void _Exit(int status) { _exit(status); }

void rank_runs(char *const *variables, bool is_replaced) {
    if (pipe_inode && !value_in(variables, RANK_VARIABLE)) note(CLEARED);
    if (is_replaced) leaves(0, true);
}

void rank_begins(void) {
    char *setting = (char *)value_in(environ, RANK_VARIABLE), variable[128], digits[16];
    int top, several, path = 0;
    (void)NEXT(_exit);
    if (!setting || sscanf(setting, "%10d %lu %d %127s %n", &top, &pipe_inode, &several, variable, &path) != 4) return;
    const char *number = value_in(environ, variable);
    if (!number && !pipe_inode) return; /* this is the launcher */
    if (number) snprintf(rank, sizeof rank, "%s", number);
    snprintf(destination, sizeof destination, "%s", setting + path);
    process = getpid();
    if (!strncmp(setting, "0000000000", 10)) {
        snprintf(digits, sizeof digits, "%010d", top = process);
        memcpy(setting, digits, 10);
    }
    is_top = top == process;
    is_one_of_several = several;
    is_mpi_program = dl_iterate_phdr(is_mpi_library, NULL) && dl_iterate_phdr(calls_init, NULL);
    if (is_mpi_program) note(BEGAN);
    on_exit(at_exit, NULL);
}
