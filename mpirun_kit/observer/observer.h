/* What the observer's parts share.
 *
 * The observer runs inside users' programs, and must never harm one. So it needs libc alone, allocates nothing, keeps
 * errno, holds no descriptor, and sets no signal handler. It may be called in a signal handler, or after vfork.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))

/* The definition of a function that this library's own hides: libc's, or that of another preloaded library. */
#define NEXT(name) ((__typeof__(&name))look_up(&next_##name, #name))
#define DECLARE_NEXT(name) static void *next_##name

static inline void *look_up(void **known, const char *name) { return *known ?: (*known = dlsym(RTLD_NEXT, name)); }

#define LONGEST 1024 /* bytes of a path. Threads and signal handlers may have small stacks */
#define RANK_VARIABLE "MPIRUN_KIT_RANK"
#define FILES_VARIABLE "MPIRUN_KIT_FILES"

/* programs.c */
extern pid_t resident_shell; /* of a farm's slot, if this process is that or a fork of it */
const char *value_in(char *const *variables, const char *name);
void shell_runs(const char *command);

/* files.c. farm/observing/observation.py says what each act means. */
enum act {
    READS = 'r', SOURCES = 's', PROBES = 'p', LISTS = 'l', WALKS = 't', LINKS = 'k', PACKAGE = 'i',
    UPDATES = 'u', WRITES = 'w', APPENDS = 'a', MAKES = 'n', MOVES_IN = 'm', REMOVES = 'x',
    HIDES = 'h', LEADS = 'g', ASKS = 'v'
};
extern char files_setting[];
void mpirun_kit_observe_files(const char *setting);
void mpirun_kit_note_libraries(void);
bool is_left_out(const char *path);
void note_file(enum act act, int folder, const char *name, int descriptor, bool follows);
void note_text(enum act act, const char *text);

/* variables.c */
void variables_begin(void);

/* rank.c */
void rank_begins(void);
void rank_runs(char *const *variables, bool is_replaced);
