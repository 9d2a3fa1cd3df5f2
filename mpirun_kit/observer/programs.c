/* Follows a process into the programs that it runs, and stays out of containers and of programs that cannot load it. */
#include "observer.h"

#include <spawn.h>
#include <sys/auxv.h>

#define PRELOAD "LD_PRELOAD"

DECLARE_NEXT(execve);
DECLARE_NEXT(execvpe);
DECLARE_NEXT(posix_spawn);
DECLARE_NEXT(posix_spawnp);

extern const ElfW(Ehdr) __ehdr_start __attribute__((visibility("hidden")));

static const char *own_path; /* stays NULL in a container's runtime */
static struct stat first_root;

/* AddressSanitizer would refuse to start behind a preloaded library. */
EXPORTED const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }

const char *value_in(char *const *variables, const char *name) {
    size_t length = strlen(name);
    for (; variables && *variables; variables++)
        if (!strncmp(*variables, name, length) && (*variables)[length] == '=') return *variables + length + 1;
    return NULL;
}

static void take_out(char *list, const char *library) {
    char *start = strstr(list, library);
    if (!start) return;
    char *end = start + strlen(library);
    if (start > list) start--; /* with its separator */
    memmove(start, end, strlen(end) + 1);
}

/* Those that are written in Go start their containers without libc. */
static bool is_container_runtime(const char *path) {
    static const char *const names[] = {"apptainer", "singularity", "run-singularity", "podman", "podman-hpc", "docker",
                                        "shifter", "sarus", "enroot", "ch-run", NULL};
    for (const char *const *name = names; path && *name; name++)
        if (!strcmp(basename(path), *name)) return true;
    return false;
}

__attribute__((constructor)) static void begin(void) {
    int kept = errno;
    Dl_info self;
    (void)NEXT(execve), (void)NEXT(execvpe), (void)NEXT(posix_spawn), (void)NEXT(posix_spawnp);
    if (dladdr(&own_path, &self) && !stat("/", &first_root)) {
        char *preload = (char *)value_in(environ, PRELOAD);
        if (!is_container_runtime((const char *)getauxval(AT_EXECFN))) {
            own_path = self.dli_fname;
            rank_begins();
        } else if (preload) {
            take_out(preload, self.dli_fname);
        }
    }
    errno = kept;
}

/* False for a program of another architecture, or with a C library of its own. */
static bool can_load_us(const char *path) {
    union {
        ElfW(Ehdr) header;
        char bytes[2048];
    } start = {0};
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return true;
    ssize_t size = read(file, start.bytes, sizeof start.bytes - 1);
    close(file);
    const ElfW(Ehdr) *header = &start.header;
    if (size < SELFMAG || memcmp(header->e_ident, ELFMAG, SELFMAG)) return true;
    if (header->e_ident[EI_CLASS] != __ehdr_start.e_ident[EI_CLASS] || header->e_machine != __ehdr_start.e_machine)
        return false;
    for (size_t index = 0, at = header->e_phoff; index < header->e_phnum; index++, at += sizeof(ElfW(Phdr))) {
        ElfW(Phdr) segment;
        if (at > sizeof start.bytes - sizeof segment) break;
        memcpy(&segment, start.bytes + at, sizeof segment);
        if (segment.p_type != PT_INTERP) continue;
        const char *loader = segment.p_offset < sizeof start.bytes ? start.bytes + segment.p_offset : "";
        return !strncmp(loader, "/lib", 4) && !strstr(loader, "musl");
    }
    return true;
}

static bool has_changed_root(void) {
    struct stat root;
    return stat("/", &root) || root.st_dev != first_root.st_dev || root.st_ino != first_root.st_ino;
}

/* The file that execvp would run for this name, or the name itself. */
static const char *on_path(const char *name, char *found, size_t size) {
    const char *folders = value_in(environ, "PATH") ?: "/bin:/usr/bin";
    while (!strchr(name, '/')) {
        size_t length = strcspn(folders, ":");
        if (length + strlen(name) + 2 <= size) {
            char *end = mempcpy(found, folders, length);
            strcpy(length ? stpcpy(end, "/") : end, name);
            if (!access(found, X_OK)) return found;
        }
        if (!folders[length]) break;
        folders += length + 1;
    }
    return name;
}

struct start {
    const char *file;
    char *const *words, *const *variables;
    bool searches;
    pid_t *child; /* NULL for exec */
    const posix_spawn_file_actions_t *actions;
    const posix_spawnattr_t *attributes;
};

static int proceed(const struct start *start, char *const *variables) {
    if (!start->child) return (start->searches ? NEXT(execvpe) : NEXT(execve))(start->file, start->words, variables);
    return (start->searches ? NEXT(posix_spawnp) : NEXT(posix_spawn))(
        start->child, start->file, start->actions, start->attributes, start->words, variables);
}

static int proceed_with_preload(const struct start *start, const char *preload, bool is_wanted) {
    size_t count = 0, kept = 0;
    while (start->variables[count]) count++;
    char *variables[count + 2], entry[sizeof PRELOAD "=:" + strlen(preload) + strlen(own_path)];
    char *list = stpcpy(entry, PRELOAD "="), *end = stpcpy(list, preload);
    if (is_wanted) strcpy(*preload ? stpcpy(end, ":") : end, own_path);
    else take_out(list, own_path);
    for (size_t index = 0; index < count; index++)
        if (strncmp(start->variables[index], entry, list - entry)) variables[kept++] = start->variables[index];
    if (*list) variables[kept++] = entry;
    variables[kept] = NULL;
    return proceed(start, variables);
}

/* A script may have set LD_PRELOAD for a library of its own, and the observer then joins that. */
static int run(struct start start) {
    if (!own_path || !start.file) return proceed(&start, start.variables);
    int kept = errno;
    char found[start.searches ? PATH_MAX : 1];
    const char *path = start.searches ? on_path(start.file, found, sizeof found) : start.file;
    const char *preload = value_in(start.variables, PRELOAD) ?: "";
    bool is_wanted = value_in(start.variables, RANK_VARIABLE) && !is_container_runtime(path) && !has_changed_root() &&
                     can_load_us(path);
    if (!access(path, X_OK)) rank_runs(start.variables, !start.child);
    errno = kept;
    if (is_wanted == (strstr(preload, own_path) != NULL)) return proceed(&start, start.variables);
    return proceed_with_preload(&start, preload, is_wanted);
}

EXPORTED int execve(const char *file, char *const words[], char *const variables[]) {
    return run((struct start){.file = file, .words = words, .variables = variables});
}

EXPORTED int execvpe(const char *file, char *const words[], char *const variables[]) {
    return run((struct start){.file = file, .words = words, .variables = variables, .searches = true});
}

EXPORTED int execv(const char *file, char *const words[]) { return execve(file, words, environ); }

EXPORTED int execvp(const char *file, char *const words[]) { return execvpe(file, words, environ); }

#define EXEC_WITH_LIST(name, with_array, variables)                            \
    EXPORTED int name(const char *file, const char *first, ...) {              \
        va_list rest;                                                          \
        size_t count = 1;                                                      \
        for (va_start(rest, first); va_arg(rest, char *);) count++;            \
        va_end(rest);                                                          \
        char *words[count + 1];                                                \
        words[0] = (char *)first;                                              \
        va_start(rest, first);                                                 \
        for (size_t at = 1; at <= count; at++) words[at] = va_arg(rest, char *); \
        char *const *given = variables;                                        \
        va_end(rest);                                                          \
        return with_array(file, words, given);                                 \
    }
EXEC_WITH_LIST(execl, execve, environ)
EXEC_WITH_LIST(execlp, execvpe, environ)
EXEC_WITH_LIST(execle, execve, va_arg(rest, char *const *))

#define SPAWN(name, searches)                                                                                  \
    EXPORTED int name(pid_t *child, const char *file, const posix_spawn_file_actions_t *actions,               \
                      const posix_spawnattr_t *attributes, char *const words[], char *const variables[]) {     \
        pid_t unwanted;                                                                                        \
        return run((struct start){file, words, variables, searches, child ?: &unwanted, actions, attributes}); \
    }
SPAWN(posix_spawn, false)
SPAWN(posix_spawnp, true)
