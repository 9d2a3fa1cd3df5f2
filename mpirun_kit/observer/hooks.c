/* The functions of libc that take a path. Each does its work, and then tells files.c.
 *
 * All their arguments are integers or pointers, so one shape serves, whatever the headers of this libc declare.
 */
#include "observer.h"

#include <sys/syscall.h>

typedef long word;

#define HOOK_WITH(name, before, after)                                                  \
    EXPORTED word hook_##name(word a, word b, word c, word d, word e) __asm__(#name);   \
    word hook_##name(word a, word b, word c, word d, word e) {                          \
        static void *next;                                                              \
        word (*real)(word, ...) = look_up(&next, #name);                                \
        if (!real) return errno = ENOSYS, -1;                                           \
        before;                                                                         \
        word result = real(a, b, c, d, e);                                              \
        after;                                                                          \
        return result;                                                                  \
    }
#define HOOK(name, after) HOOK_WITH(name, , if (*files_setting && !is_bad_address(result)) { after; })
#define BOTH(name, after) HOOK(name, after) HOOK(name##64, after)
#define HERE AT_FDCWD

static bool is_bad_address(word result) { return (int)result == -1 && errno == EFAULT; }

static void note(enum act act, word folder, word path) { note_file(act, folder, (char *)path, -1, false); }

/* A shell asks about the folders in these two as it starts. */
static void probed(word folder, word path, word flags) {
    const char *name = (char *)path ?: "";
    if (*name != '/' || (strcmp(name, value_in(environ, "OLDPWD") ?: "") && strcmp(name, value_in(environ, "PWD") ?: "")))
        note_file(PROBES, folder, name, -1, !(flags & AT_SYMLINK_NOFOLLOW));
}

static void opened(word folder, word path, int flags, int descriptor) {
    enum act act = (flags & O_ACCMODE) == O_RDONLY && !(flags & O_CREAT) ? READS
                   : flags & (O_TRUNC | O_EXCL)                          ? WRITES
                   : flags & O_APPEND                                    ? APPENDS
                                                                         : UPDATES;
    if (descriptor < 0 || !(flags & O_PATH))
        note_file(descriptor < 0 && act != READS ? PROBES : act, folder, (char *)path, descriptor, !(flags & O_NOFOLLOW));
}

static void opened_stream(word path, word mode, word stream) {
    const char *letters = (char *)mode;
    int flags = *letters == 'w' ? O_WRONLY | O_TRUNC : *letters == 'a' ? O_WRONLY | O_APPEND : strchr(letters, '+') ? O_RDWR : 0;
    opened(HERE, path, flags, stream ? fileno((FILE *)stream) : -1);
}

static void made(word folder, word path, int result) { note(result ? PROBES : MAKES, folder, path); }

static void moved(word from_folder, word from, word folder, word path, int result) {
    if (!result) note(REMOVES, from_folder, from), note(MOVES_IN, folder, path);
}

/* Whether Python itself is listing a folder, in its search for modules or for their metadata. */
static bool is_search_for_modules(void *caller) {
    int (*lock)(void) = dlsym(RTLD_DEFAULT, "PyGILState_Ensure");
    Dl_info python, calling;
    if (!lock) return dlerror(), false;
    if (!dladdr(lock, &python) || !dladdr(caller, &calling) || python.dli_fbase != calling.dli_fbase) return false;
    void *(*globals_now)(void) = dlsym(RTLD_DEFAULT, "PyEval_GetGlobals");
    void *(*item)(void *, const char *) = dlsym(RTLD_DEFAULT, "PyDict_GetItemString");
    void (*unlock)(int) = dlsym(RTLD_DEFAULT, "PyGILState_Release");
    int state = lock();
    void *globals = globals_now();
    bool is_search = globals && (item(globals, "FileFinder") || item(globals, "FastPath"));
    unlock(state);
    return is_search;
}

static void listed(word folder, word path, void *caller) {
    int kept = errno;
    if (!caller || !is_search_for_modules(caller)) note_file(LISTS, folder, (char *)path, -1, true);
    errno = kept;
}

/* glob lists folders past the hooks. This is the first of them. */
static void globbed(const char *pattern) {
    char folder[1024] = ".";
    const char *wild = strpbrk(pattern, "*?["), *slash = wild ? memrchr(pattern, '/', wild - pattern) : NULL;
    if (slash) snprintf(folder, sizeof folder, "%.*s/", (int)(slash - pattern), pattern);
    wild ? listed(HERE, (word)folder, NULL) : probed(HERE, (word)pattern, 0);
}

/* A resident shell gives each line a group, which the agent knows of. */
static void leads_group(pid_t leader) {
    char digits[16];
    if (resident_shell && (getpgrp() == resident_shell || getpgid(leader) == (leader ?: getpid()))) return;
    snprintf(digits, sizeof digits, "%d", leader ?: getpid());
    note_text(LEADS, digits);
}

BOTH(open, opened(HERE, a, b, result))
BOTH(openat, opened(a, b, c, result))
BOTH(creat, opened(HERE, a, O_WRONLY | O_TRUNC, result))
HOOK(__open_2, opened(HERE, a, b, result))
HOOK(__open64_2, opened(HERE, a, b, result))
HOOK(__openat_2, opened(a, b, c, result))
HOOK(__openat64_2, opened(a, b, c, result))
BOTH(fopen, opened_stream(a, b, result))
BOTH(freopen, opened_stream(a, b, result))
BOTH(mkstemp, opened(HERE, a, O_RDWR | O_EXCL, result))
BOTH(mkostemp, opened(HERE, a, O_RDWR | O_EXCL, result))
BOTH(mkstemps, opened(HERE, a, O_RDWR | O_EXCL, result))
BOTH(mkostemps, opened(HERE, a, O_RDWR | O_EXCL, result))
HOOK(mkdtemp, made(HERE, a, !result))
HOOK_WITH(truncate, note_file(UPDATES, HERE, (char *)a, -1, true), )
HOOK_WITH(truncate64, note_file(UPDATES, HERE, (char *)a, -1, true), )
HOOK(posix_spawn_file_actions_addopen, note_file(UPDATES, HERE, (char *)c, -1, true))

BOTH(stat, probed(HERE, a, 0))
BOTH(lstat, note(PROBES, HERE, a))
BOTH(fstatat, probed(a, b, d))
HOOK(statx, probed(a, b, c))
BOTH(__xstat, probed(HERE, b, 0)) /* these three are in programs that were built before glibc 2.33 */
BOTH(__lxstat, note(PROBES, HERE, b))
BOTH(__fxstatat, probed(b, c, e))
HOOK(access, probed(HERE, a, 0))
HOOK(eaccess, probed(HERE, a, 0))
HOOK(euidaccess, probed(HERE, a, 0))
HOOK(faccessat, probed(a, b, d))
HOOK(chdir, if ((int)result) probed(HERE, a, 0))
HOOK(readlinkat, note(PROBES, a, b))
HOOK(__realpath_chk, probed(HERE, a, 0))
HOOK(canonicalize_file_name, probed(HERE, a, 0))

HOOK(opendir, listed(HERE, a, __builtin_return_address(0)))
HOOK(fdopendir, note_file(WALKS, a, ".", -1, true))
BOTH(scandir, listed(HERE, a, NULL))
BOTH(glob, globbed((char *)a))

HOOK(mkdir, made(HERE, a, result))
HOOK(mkdirat, made(a, b, result))
HOOK(symlink, made(HERE, b, result))
HOOK(symlinkat, made(b, c, result))
HOOK(link, (note(READS, HERE, a), made(HERE, b, result)))
HOOK(linkat, (note(READS, a, b), made(c, d, result)))
HOOK(unlink, note(REMOVES, HERE, a))
HOOK(unlinkat, note(REMOVES, a, b))
HOOK(remove, note(REMOVES, HERE, a))
HOOK(rmdir, note(REMOVES, HERE, a))
HOOK_WITH(rename, note(READS, HERE, a), moved(HERE, a, HERE, b, result))
HOOK_WITH(renameat, note(READS, a, b), moved(a, b, c, d, result))
HOOK_WITH(renameat2, note(READS, a, b), moved(a, b, c, d, result))

HOOK_WITH(setsid, leads_group(0), )
HOOK_WITH(setpgid, leads_group(b ?: a), )
HOOK_WITH(system, shell_runs((char *)a), )
HOOK_WITH(popen, shell_runs((char *)a), )

/* jemalloc calls this as it starts, when dlsym must not be called. */
EXPORTED word hook_readlink(word path, word text, word size) __asm__("readlink");
word hook_readlink(word path, word text, word size) {
    word result = syscall(SYS_readlinkat, HERE, path, text, size);
    if (!is_bad_address(result)) note(PROBES, HERE, path);
    return result;
}

/* dlsym may give the older of libc's two versions, which takes no NULL. */
char *__realpath_chk(const char *, char *, size_t);
EXPORTED char *hook_realpath(const char *path, char *real) __asm__("realpath");
char *hook_realpath(const char *path, char *real) { return __realpath_chk(path, real, PATH_MAX); }
