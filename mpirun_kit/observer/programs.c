/* Follows a process into the programs that it runs, and stays out of containers and of programs that cannot load it. */
#include "observer.h"

#include <spawn.h>
#include <sys/auxv.h>

#define PRELOAD "LD_PRELOAD"
#define RESTORED "+" /* in front of a setting that the environment had lost */

DECLARE_NEXT(execve);
DECLARE_NEXT(execvpe);
DECLARE_NEXT(posix_spawn);
DECLARE_NEXT(posix_spawnp);

extern const ElfW(Ehdr) __ehdr_start __attribute__((visibility("hidden")));

static const char *own_path; /* stays NULL in a container's runtime */
static struct stat first_root;
pid_t resident_shell;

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

static bool is_among(const char *path, const char *const *names) {
    while (path && *names && strcmp(basename(path), *names)) names++;
    return path && *names;
}

/* Those that are written in Go start their containers without libc. */
static bool is_container_runtime(const char *path) {
    static const char *const names[] = {"apptainer", "singularity", "run-singularity", "podman", "podman-hpc", "docker",
                                        "shifter", "sarus", "enroot", "ch-run", NULL};
    return is_among(path, names);
}

/* What these start is not their descendant, and may be on another node. */
static bool is_remote_launcher(const char *path) {
    static const char *const names[] = {"ssh", "rsh", "srun", "aprun", "flux", "pbsdsh", "jsrun", "blaunch", NULL};
    return is_among(path, names) || strstr(path, "/pals/");
}

/* The loader looks like a static program, but with this variable it only lists another's libraries. */
static bool only_lists_libraries(const char *path, char *const *variables) {
    const char *name = basename(path);
    return value_in(variables, "LD_TRACE_LOADED_OBJECTS") && !strncmp(name, "ld", 2) && strstr(name, ".so");
}

/* It counts by the files that its arguments name, also after an = sign. */
static void note_unseen(const char *path, char *const *words, char *const *variables) {
    if (!only_lists_libraries(path, variables)) note_text(HIDES, basename(path));
    while (words && *words && *++words) {
        const char *sign = strchr(*words, '=');
        if (strlen(*words) < 512) note_file(UPDATES, AT_FDCWD, *words, -1, true);
        if (sign && strlen(sign) < 512) note_file(UPDATES, AT_FDCWD, sign + 1, -1, true);
    }
}

/* A program that was given no such variables does not see them. */
static void begin_files(char *preload, const char *library, const char *program) {
    const char *setting = value_in(environ, FILES_VARIABLE);
    if (!setting) return;
    if (value_in(environ, "_mk_mark")) resident_shell = getpid();
    mpirun_kit_observe_files(setting + (*setting == *RESTORED));
    note_file(READS, AT_FDCWD, program, -1, true);
    mpirun_kit_note_libraries();
    if (*setting != *RESTORED || !preload) return;
    take_out(preload, library);
    for (char **from = environ, **to = environ; (*to = *from); from++)
        if (strncmp(*from, FILES_VARIABLE "=", sizeof FILES_VARIABLE) && strcmp(*from, PRELOAD "=")) to++;
}

/* system and popen start their shell past the hooks. */
void shell_runs(const char *command) {
    bool is_preloaded = own_path && strstr(value_in(environ, PRELOAD) ?: "", own_path);
    if (command && !(is_preloaded && value_in(environ, FILES_VARIABLE))) note_text(HIDES, "sh");
}

__attribute__((constructor)) static void begin(int count, char *const *words) {
    (void)count;
    int kept = errno;
    Dl_info self;
    (void)NEXT(execve), (void)NEXT(execvpe), (void)NEXT(posix_spawn), (void)NEXT(posix_spawnp);
    variables_begin();
    if (dladdr(&own_path, &self) && !stat("/", &first_root)) {
        char *preload = (char *)value_in(environ, PRELOAD);
        const char *program = (const char *)getauxval(AT_EXECFN) ?: "";
        begin_files(preload, self.dli_fname, program);
        if (*files_setting && (is_container_runtime(program) || is_remote_launcher(program)))
            note_unseen(program, words, environ);
        if (!is_container_runtime(program)) {
            own_path = self.dli_fname;
            rank_begins();
        } else if (preload) {
            take_out(preload, self.dli_fname);
            *files_setting = '\0';
        }
    }
    errno = kept;
}

enum sight { SEEN, UNSEEN, HARMED };

/* A static, Go or setuid program goes past the hooks. One of another architecture, or with a C library of its own,
 * cannot load them. library.py asks the same. */
static enum sight sight_of(const char *path) {
    union {
        ElfW(Ehdr) header;
        char bytes[4096];
    } start = {0};
    struct stat status;
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return SEEN;
    ssize_t size = read(file, start.bytes, sizeof start.bytes - 1);
    bool is_setuid = !fstat(file, &status) && status.st_mode & (S_ISUID | S_ISGID);
    close(file);
    const ElfW(Ehdr) *header = &start.header;
    if (size < SELFMAG || memcmp(header->e_ident, ELFMAG, SELFMAG)) return SEEN;
    if (header->e_ident[EI_CLASS] != __ehdr_start.e_ident[EI_CLASS] || header->e_machine != __ehdr_start.e_machine)
        return HARMED;
    for (size_t index = 0, at = header->e_phoff; index < header->e_phnum; index++, at += sizeof(ElfW(Phdr))) {
        ElfW(Phdr) segment;
        if (at > sizeof start.bytes - sizeof segment) break;
        memcpy(&segment, start.bytes + at, sizeof segment);
        if (segment.p_type != PT_INTERP) continue;
        const char *loader = segment.p_offset < sizeof start.bytes ? start.bytes + segment.p_offset : "";
        if (strncmp(loader, "/lib", 4) || strstr(loader, "musl")) return HARMED;
        return is_setuid || memmem(start.bytes, size, "\4\0\0\0Go\0", 7) ? UNSEEN : SEEN;
    }
    return strcmp(basename(path), "ldconfig") ? UNSEEN : SEEN; /* which ctypes runs, and which reads no user's file */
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

static int proceed_with_preload(const struct start *start, const char *preload, bool is_wanted, bool restores) {
    size_t count = 0, kept = 0;
    while (start->variables && start->variables[count]) count++;
    char *variables[count + 3], entry[sizeof PRELOAD "=:" + strlen(preload) + strlen(own_path)];
    char setting[sizeof FILES_VARIABLE "=" RESTORED + strlen(files_setting)];
    char *list = stpcpy(entry, PRELOAD "="), *end = stpcpy(list, preload);
    if (!is_wanted) take_out(list, own_path);
    else if (!strstr(list, own_path)) strcpy(*preload ? stpcpy(end, ":") : end, own_path);
    for (size_t index = 0; index < count; index++)
        if (strncmp(start->variables[index], entry, list - entry)) variables[kept++] = start->variables[index];
    if (*list) variables[kept++] = entry;
    strcpy(stpcpy(setting, FILES_VARIABLE "=" RESTORED), files_setting);
    if (restores) variables[kept++] = setting;
    variables[kept] = NULL;
    return proceed(start, variables);
}

/* A script may have set LD_PRELOAD for a library of its own, or cleared the environment. The observer follows. */
static int run(struct start start) {
    if (!own_path || !start.file) return proceed(&start, start.variables);
    int kept = errno;
    char found[start.searches ? PATH_MAX : 1];
    const char *path = start.searches ? on_path(start.file, found, sizeof found) : start.file;
    const char *preload = value_in(start.variables, PRELOAD) ?: "", *setting = value_in(start.variables, FILES_VARIABLE);
    bool is_asked = *files_setting || setting || value_in(start.variables, RANK_VARIABLE);
    enum sight sight = !is_asked || is_container_runtime(path) || has_changed_root() ? HARMED : sight_of(path);
    bool is_wanted = sight != HARMED, restores = sight == SEEN && *files_setting && !setting;
    if (!access(path, X_OK)) {
        bool has_other_log = setting && strcmp(setting, files_setting); /* as a task of a farm within this task has */
        bool is_unseen = sight != SEEN || has_other_log;
        if (*files_setting && is_unseen) note_unseen(path, start.words, start.variables);
        if (!start.child && *files_setting) mpirun_kit_note_libraries();
        rank_runs(start.variables, !start.child);
    }
    errno = kept;
    if (!restores && is_wanted == (strstr(preload, own_path) != NULL)) return proceed(&start, start.variables);
    return proceed_with_preload(&start, preload, is_wanted, restores);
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
