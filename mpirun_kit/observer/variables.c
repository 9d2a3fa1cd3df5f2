/* Records the variables that a compiled program in a farm's task asks for.
 *
 * Its own code counts, and Fortran's runtime, through which Fortran asks. Other libraries do not: MPI and OpenMP read
 * hundreds of settings, and tuning one for a member that failed must not repeat those that finished.
 */
#include "observer.h"

#include <stdint.h>
#include <sys/syscall.h>

#define CALLERS 64

DECLARE_NEXT(getenv);

void variables_begin(void) { (void)NEXT(getenv); }

static bool is_fortrans(const char *library) {
    static const char *const starts[] = {"libgfortran", "libifcore", "libifport", "libnvf", "libflang",
                                         "libf.", "libfi.", "libu.", NULL}; /* the last three are Cray's */
    const char *const *start = starts;
    while (*start && strncmp(basename(library), *start, strlen(*start))) start++;
    return *start;
}

/* Python's own settings do not count, and its scripts are read for theirs. */
static bool is_users_program(void) {
    char path[LONGEST] = "";
    return syscall(SYS_readlinkat, AT_FDCWD, "/proc/self/exe", path, sizeof path - 1) < 0
           || !(is_left_out(path) || !strncmp(basename(path), "python", 6));
}

enum code { ELSEWHERE, OWN, OTHERS };

static int whose_code(struct dl_phdr_info *object, size_t size, void *address) {
    (void)size;
    for (const ElfW(Phdr) *each = object->dlpi_phdr; each < object->dlpi_phdr + object->dlpi_phnum; each++)
        if (each->p_type == PT_LOAD && (uintptr_t)address - object->dlpi_addr - each->p_vaddr < each->p_memsz)
            return (*object->dlpi_name ? is_fortrans(object->dlpi_name) : is_users_program()) ? OWN : OTHERS;
    return ELSEWHERE;
}

/* The answers are kept, so that threads which ask in a loop do not queue for the loader's lock. */
static bool counts(void *caller) {
    static _Atomic uintptr_t answers[CALLERS];
    uintptr_t address = (uintptr_t)caller, answer = answers[address % CALLERS];
    if (answer >> 1 != address)
        answers[address % CALLERS] = answer = address << 1 | (dl_iterate_phdr(whose_code, caller) == OWN);
    return answer & 1;
}

/* An allocator asks as it starts, before the observer has begun, when dlsym must not be called. */
static char *asked(const char *name, void *caller) {
    int kept = errno;
    if (*files_setting && strlen(name) < LONGEST && counts(caller)) note_text(ASKS, name);
    errno = kept;
    return next_getenv ? NEXT(getenv)(name) : (char *)value_in(environ, name);
}

EXPORTED char *getenv(const char *name) { return asked(name, __builtin_return_address(0)); }

/* It differs only in a setuid program, which does not load the observer. */
EXPORTED char *secure_getenv(const char *name) { return asked(name, __builtin_return_address(0)); }
