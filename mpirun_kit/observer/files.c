/* Records what a farm's task does to files. farm/observing/observation.py makes the log, and reads it.
 *
 * MPIRUN_KIT_FILES is "LOG:RULE:RULE...". A rule is - or + and the start of a path, and the first that fits a path says
 * whether it is left out. The log has a header that all processes share, and then records:
 *
 *   ACT TYPE SIZE MTIME CTIME \0 PATH \0 OTHER \0 \n
 *
 * PATH has no links in it. OTHER is the path as the program spelled it, if that differs. TYPE is f, d, l, or - if
 * nothing is there. A log that has lost a record also loses its permissions, which takes no descriptor and no space.
 */
#include "observer.h"

#include <stdatomic.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#define LIMIT (16u << 20) /* bytes of records */
#define RECENT 2048

static struct header {
    _Atomic uint64_t written, epoch; /* a new epoch makes all that is recent be recorded again */
    uint64_t recent[RECENT];
} *header;

char files_setting[4 * PATH_MAX];
static char log_path[256];
static bool is_shell;

/* These go past the hooks. */
static int open_at(int folder, const char *path, int flags) { return syscall(SYS_openat, folder, path, flags | O_CLOEXEC); }
static void lose(void) { syscall(SYS_fchmodat, AT_FDCWD, log_path, 0); }

static bool path_of(int descriptor, char *path) {
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    long length = descriptor == AT_FDCWD ? syscall(SYS_getcwd, path, LONGEST) - 1
                                         : syscall(SYS_readlinkat, AT_FDCWD, link, path, LONGEST);
    if (length == LONGEST || (length < 0 && errno == ERANGE)) lose();
    if (length <= 0 || length == LONGEST) return false;
    path[length] = '\0';
    return *path == '/';
}

bool is_left_out(const char *path) {
    const char *python = strstr(path, "/lib/python3.") ?: strstr(path, "/lib64/python3.");
    if ((python && !strstr(python, "-packages/")) || strstr(path, "/__pycache__")) return true;
    if (strstr(path, "/.mpirun_kit.") || !strcmp(path, log_path)) return true;
    for (const char *rule = strchr(files_setting, ':'); rule; rule = strchr(rule + 1, ':')) {
        size_t length = strcspn(rule + 2, ":");
        if (!strncmp(path, rule + 2, length) && (!path[length] || path[length] == '/')) return rule[1] == '-';
    }
    return !strcmp(path, "/") || (!strncmp(path, "/dev/", 5) && (strncmp(path, "/dev/shm/", 9) || !strchr(path + 9, '/')));
}

static bool has_header(void) {
    if (header) return true;
    int file = open_at(AT_FDCWD, log_path, O_RDWR);
    void *mapped = file < 0 ? MAP_FAILED : mmap(NULL, sizeof *header, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (file >= 0) close(file);
    if (mapped == MAP_FAILED) return lose(), false;
    header = mapped;
    return true;
}

static bool is_recent(int act, const char *path) {
    uint64_t hash = (header->epoch << 9 | act) * 0x9e3779b97f4a7c15;
    while (*path) hash = (hash ^ (unsigned char)*path++) * 0x100000001b3;
    uint64_t *place = &header->recent[(hash >> 32) % RECENT];
    return *place == hash || (*place = hash, false);
}

static void append(enum act act, const struct stat *status, const char *path, const char *other) {
    char record[2 * LONGEST + 96];
    struct rlimit most;
    const struct stat *found = status ?: &(struct stat){0};
    char type = !status ? '-' : S_ISDIR(found->st_mode) ? 'd' : S_ISLNK(found->st_mode) ? 'l' : 'f';
    size_t length = snprintf(record, sizeof record, "%c %c %lld %lld%09ld %lld%09ld%c%s%c%s%c\n", act, type,
                             (long long)found->st_size, (long long)found->st_mtim.tv_sec, found->st_mtim.tv_nsec,
                             (long long)found->st_ctim.tv_sec, found->st_ctim.tv_nsec, 0, path, 0, other, 0);
    uint64_t end = (header->written += length) + sizeof *header;
    bool fits = length < sizeof record && end < LIMIT && !getrlimit(RLIMIT_FSIZE, &most) && end + 65536 < most.rlim_cur;
    int file = fits ? open_at(AT_FDCWD, log_path, O_WRONLY | O_APPEND) : -1;
    if (file < 0 || syscall(SYS_write, file, record, length) != (long)length) lose();
    if (file >= 0) close(file);
}

void note_text(enum act act, const char *text) {
    int kept = errno;
    if (*log_path && has_header() && !is_recent(act, text)) append(act, NULL, text, "");
    errno = kept;
}

static bool spell_out(int folder, const char *name, char *path) {
    *path = '\0';
    if (*name != '/' && !path_of(folder, path)) return false;
    size_t length = strlen(path);
    if (length + strlen(name) + 2 > LONGEST) return lose(), false;
    if (length > 1) path[length++] = '/';
    char *end = stpcpy(path + length, name);
    while (end > path + 1 && (end[-1] == '/' || (end[-1] == '.' && end[-2] == '/'))) *--end = '\0';
    return true;
}

/* What is not there is named by its folder, where that is there. */
static void resolve_absent(char *spelled, char *real) {
    char *slash = strrchr(spelled, '/');
    *slash = '\0';
    int folder = open_at(AT_FDCWD, spelled, O_PATH);
    *slash = '/';
    if (folder >= 0 && path_of(folder, real) && strlen(real) + strlen(slash) < LONGEST) strcat(real, slash);
    else strcpy(real, spelled);
    if (folder >= 0) close(folder);
}

static void record(enum act act, int folder, const char *name, int descriptor, bool follows) {
    char spelled[LONGEST], real[LONGEST];
    struct stat status;
    if (!spell_out(folder, name, spelled) || is_left_out(spelled) || !has_header()) return;
    char *package = strstr(spelled, "-packages/");
    if (package && (act == READS || act == PROBES) && strstr(spelled, "/python")) {
        *strchrnul(package + 10, '/') = '\0';
        return note_text(PACKAGE, spelled);
    }
    if (act == READS && is_shell) act = SOURCES;
    if (act == MAKES || act == REMOVES || act == MOVES_IN) header->epoch++; /* a name may now lead elsewhere */
    if (is_recent(act | (descriptor < 0) << 7 | follows << 8, spelled)) return;
    int own = descriptor < 0 && follows ? open_at(folder, name, O_PATH) : -1;
    if (descriptor < 0 && own < 0) own = open_at(folder, name, O_PATH | O_NOFOLLOW);
    if (descriptor < 0 && own < 0 && (errno == EMFILE || errno == ENFILE)) return lose();
    int file = descriptor < 0 ? own : descriptor;
    bool is_there = file >= 0 && !syscall(SYS_fstat, file, &status);
    bool is_named = is_there ? path_of(file, real) : (resolve_absent(spelled, real), true);
    if (own >= 0) close(own);
    if (is_there && (!status.st_nlink || !(S_ISREG(status.st_mode) || S_ISDIR(status.st_mode) || S_ISLNK(status.st_mode))))
        return;
    if (!is_named) return;
    if (is_left_out(real)) append(LINKS, NULL, "", spelled); /* only the links on the way are the user's */
    else append(act, is_there ? &status : NULL, real, strcmp(real, spelled) ? spelled : "");
}

void note_file(enum act act, int folder, const char *name, int descriptor, bool follows) {
    int kept = errno;
    if (*log_path && name && *name) record(act, folder, name, descriptor, follows);
    errno = kept;
}

static unsigned long long loads;
static size_t libraries; /* that are known */

static int note_library(struct dl_phdr_info *object, size_t size, void *counted) {
    size_t *count = counted;
    (void)size;
    if (!*count && loads == object->dlpi_adds) return 1;
    loads = object->dlpi_adds;
    bool may_be_new = ++*count + object->dlpi_subs > libraries;
    if (may_be_new && strchr(object->dlpi_name, '/')) note_file(READS, AT_FDCWD, object->dlpi_name, -1, true);
    return 0;
}

/* The loader opens its files past the hooks, and a hook on dlopen would change where that looks. */
EXPORTED void mpirun_kit_note_libraries(void) {
    size_t count = 0;
    if (!dl_iterate_phdr(note_library, &count)) libraries = count;
}

__attribute__((destructor)) static void end(void) {
    if (*log_path) mpirun_kit_note_libraries();
}

/* A worker is a fork of a process that had no log, so it calls this itself. */
EXPORTED void mpirun_kit_observe_files(const char *setting) {
    size_t length = strcspn(setting, ":"), name = strlen(program_invocation_short_name);
    if (length >= sizeof log_path || strlen(setting) >= sizeof files_setting) return;
    strcpy(files_setting, setting);
    *(char *)mempcpy(log_path, setting, length) = '\0';
    is_shell = name >= 2 && !strncmp(program_invocation_short_name + name - 2, "sh", 2);
}
