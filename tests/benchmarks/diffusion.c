/* A small hybrid model: each rank smooths its own strip with OpenMP, and all agree on a sum at each step. */
#include <mpi.h>
#include <stdio.h>

enum { POINTS = 1 << 20, STEPS = 400 };
static double field[2][POINTS];

int main(int argc, char **argv) {
    int rank, provided;
    double total = 0;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int point = 0; point < POINTS; point++) field[0][point] = field[1][point] = 1 + point % 7;
    MPI_Barrier(MPI_COMM_WORLD);
    double began = MPI_Wtime();
    for (int step = 0; step < STEPS; step++) {
        double *old = field[step % 2], *new = field[1 - step % 2], sum = 0;
#pragma omp parallel for reduction(+ : sum)
        for (int point = 1; point < POINTS - 1; point++) {
            new[point] = (old[point - 1] + 2 * old[point] + old[point + 1]) / 4;
            sum += new[point];
        }
        MPI_Allreduce(&sum, &total, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    }
    if (rank == 0) printf("%f\n", MPI_Wtime() - began);
    MPI_Finalize();
    return total <= 0;
}
