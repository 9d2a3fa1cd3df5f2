/* Writes what this rank sees to $REPORTS/RANK.json, as report.py does. */
#include <mpi.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, size, provided, sum = 0, threads = 0;
    char host[256], cwd[4096], path[4200];
    const char *stack = getenv("OMP_STACKSIZE");

    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
#pragma omp parallel reduction(+ : threads)
    threads += 1;
    if (gethostname(host, sizeof host) || !getcwd(cwd, sizeof cwd)) return 1;
    snprintf(path, sizeof path, "%s/%d.json", getenv("REPORTS"), rank);
    FILE *out = fopen(path, "w");
    if (!out) return 1;
    fprintf(out, "{\"program\": \"%s\", \"size\": %d, \"sum\": %d, \"threads\": %d, ", argv[0], size, sum, threads);
    fprintf(out, "\"host\": \"%s\", \"cwd\": \"%s\", \"stack\": \"%s\", \"args\": [", host, cwd, stack ? stack : "");
    for (int i = 1; i < argc; i++) fprintf(out, "%s\"%s\"", i > 1 ? ", " : "", argv[i]);
    fprintf(out, "]}\n");
    fclose(out);
    return MPI_Finalize();
}
