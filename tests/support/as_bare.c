/* Small MPI programs whose behaviour must be the same under the kit as under a bare launcher: as_bare WHAT NAME.
 * Each rank writes what it saw to the file NAME.RANK. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

extern char **environ;
static volatile sig_atomic_t counts[NSIG];

static void count(int number) { counts[number]++; }

static FILE *create(const char *name, int rank, const char *ending) {
    char path[256];
    snprintf(path, sizeof path, "%s.%d%s", name, rank, ending);
    return fopen(path, "w");
}

/* Counts each signal until the file NAME.go is there. NAME.RANK.up holds the counts so far. */
static void count_signals(const char *name, int rank) {
    char go[256];
    snprintf(go, sizeof go, "%s.go", name);
    for (int number = 1; number < NSIG; number++) sigaction(number, &(struct sigaction){.sa_handler = count}, NULL);
    for (int last = -1, total = 0; access(go, F_OK); usleep(20000), total = 0) {
        for (int number = 1; number < NSIG; number++) total += counts[number];
        if (total == last) continue;
        FILE *file = create(name, rank, ".up");
        fprintf(file, "%d\n", last = total);
        fclose(file);
    }
}

int main(int argc, char **argv) {
    const char *what = argv[1], *name = argv[2];
    int rank, size, *appnum, is_set, status = 0;
    char **variables = calloc(4096, sizeof *variables);
    for (int index = 0; environ[index]; index++) variables[index] = strdup(environ[index]);
    sigset_t blocked;
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    char dispositions[NSIG] = "";
    for (int number = 1; number < 32; number++) {
        struct sigaction action = {0};
        sigaction(number, NULL, &action);
        dispositions[number - 1] = sigismember(&blocked, number) ? 'b' : action.sa_handler == SIG_IGN ? 'i' : '-';
    }
    MPI_Comm parent, children;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &appnum, &is_set);
    MPI_Comm_get_parent(&parent);
    if (parent != MPI_COMM_NULL) {
        MPI_Barrier(parent);
        MPI_Comm_disconnect(&parent);
        return MPI_Finalize();
    }
    FILE *seen = create(name, rank, "");
    fprintf(seen, "size %d\nappnum %d\nsignals %s\n", size, is_set ? *appnum : -1, dispositions);
    if (!strcmp(what, "variables"))
        while (*variables) fprintf(seen, "variable %.*s\n", (int)strcspn(*variables, "\n"), *variables), variables++;
    if (!strcmp(what, "output")) printf("no end of line"), fprintf(stderr, "error %d\n", rank);
    if (!strcmp(what, "input") && !rank)
        for (int letter; (letter = getchar()) != EOF;) fputc(letter, seen);
    if (!strcmp(what, "status")) status = 3;
    if (!strcmp(what, "fork") && !fork()) _exit(0);
    if (!strcmp(what, "system")) fprintf(seen, "system %d\n", system("exit 2"));
    if (!strcmp(what, "spawn")) {
        MPI_Comm_spawn(argv[0], argv + 1, 1, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &children, MPI_ERRCODES_IGNORE);
        MPI_Barrier(children);
        MPI_Comm_disconnect(&children);
    }
    if (!strcmp(what, "signals")) {
        count_signals(name, rank);
        for (int number = 1; number < NSIG; number++)
            if (counts[number] && number != SIGCONT) fprintf(seen, "got %d: %d\n", number, counts[number]);
    }
    fclose(seen);
    MPI_Finalize();
    if (!strcmp(what, "_exit")) _exit(0);
    if (!strcmp(what, "exec")) execlp("echo", "echo", "post step", (char *)NULL);
    return status;
}
