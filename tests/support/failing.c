/* An MPI program in which one rank fails: failing HOW RANK OTHERS. The others "sleep", or "talk" to that rank. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void use_up_memory(void) {
    for (;;) {
        volatile char *block = malloc(1 << 24);
        for (int byte = 0; byte < 1 << 24; byte += 4096) block[byte] = 1;
    }
}

int main(int argc, char **argv) {
    const char *how = argv[1];
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == atoi(argv[2])) {
        printf("last words\n");
        fflush(stdout);
        if (!strcmp(how, "exit")) exit(17);
        if (!strcmp(how, "_exit")) _exit(23);
        if (!strcmp(how, "exit139")) _exit(139);
        if (!strcmp(how, "segfault")) *(volatile int *)0 = 1;
        if (!strcmp(how, "kill")) raise(SIGKILL);
        if (!strcmp(how, "abort")) MPI_Abort(MPI_COMM_WORLD, 19);
        if (!strcmp(how, "mistake")) MPI_Send(&rank, 1, MPI_INT, 999, 0, MPI_COMM_WORLD);
        if (!strcmp(how, "memory")) use_up_memory();
        if (!strcmp(how, "wait")) fclose(fopen("waiting", "w"));
    } else if (!strcmp(argv[3], "talk")) {
        MPI_Barrier(MPI_COMM_WORLD);
    }
    sleep(600);
    MPI_Finalize();
    return 0;
}
